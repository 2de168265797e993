import shutil

import pytest

from mlxq import OptionError, SourceError, convert_model
from tests.support.interrupting import Interrupting
from tests.support.models import assert_same_tensors, change_config, change_tensors, tensors_of

LEARNING = {"Calibrating", "Sampling text", "Measuring sensitivity"}
GPTQ = {"method": "gptq", "calibration_tokens": 512, "check": False}


@pytest.fixture
def file(llama, tmp_path):
    convert_model(llama, tmp_path / "first", statistics=tmp_path / "notes/learned", check=False)
    return tmp_path / "notes/learned"


def test_later_runs_learn_nothing_again_and_give_the_same_tensors(llama, file, tmp_path):
    adding = Interrupting()
    convert_model(llama, tmp_path / "added", target_bpw=6, statistics=file, progress=adding, **GPTQ)
    assert LEARNING - {*adding.stages} == {"Calibrating"}
    moved, saved = (
        shutil.copytree(llama, tmp_path / "moved", copy_function=shutil.copy),
        file.read_bytes(),
    )
    for number, options in enumerate(
        [{"target_bpw": 4.5, "layers": ["q_proj=8"]} | GPTQ, {"bits": 3}]
    ):
        reused, afresh = tmp_path / f"reused-{number}", tmp_path / f"afresh-{number}"
        convert_model(moved, reused, statistics=file, progress=(own := Interrupting()), **options)
        assert not LEARNING & {*own.stages}
        assert_same_tensors(reused, convert_model(llama, afresh, **options).output)
    assert file.read_bytes() == saved


def test_another_seed_samples_text_of_its_own(llama, file, tmp_path, out):
    convert_model(llama, tmp_path / "usual", statistics=file, **GPTQ)
    convert_model(llama, out, statistics=file, seed=1, **GPTQ)
    assert_same_tensors(out, convert_model(llama, tmp_path / "afresh", seed=1, **GPTQ).output)


@pytest.mark.parametrize("what", ["one weight", "config", "text"])
def test_a_file_of_something_else_is_refused(what, llama, file, tmp_path, out):
    saved, options = file.read_bytes(), {}
    if what == "one weight":
        table = tensors_of(llama)[name := "model.embed_tokens.weight"]
        table[171, 77] += 1
        change_tensors(llama, {name: table})
    elif what == "config":
        change_config(llama, rope_theta=10.0)
    else:
        options["calibration"] = tmp_path / "own.txt"
        options["calibration"].write_text("the other text " * 50)
    with pytest.raises(
        SourceError, match="other calibration text" if options else "another source"
    ):
        convert_model(llama, out, statistics=file, **options)
    assert file.read_bytes() == saved and not out.exists()


def test_damage_anywhere_is_refused_and_the_file_is_left_alone(llama, file, out):
    saved = file.read_bytes()
    header = 8 + int.from_bytes(saved[:8], "little")
    places = [*range(0, header, 97), *range(header, len(saved), 997)]
    flips = (saved[:i] + bytes([saved[i] ^ 1]) + saved[i + 1 :] for i in places)
    for content in (
        b"",
        saved[:-9],
        b"\x80\x04pickle",
        (llama / "model.safetensors").read_bytes(),
        *flips,
    ):
        file.write_bytes(content)
        with pytest.raises(SourceError, match="learned"):
            convert_model(llama, out, statistics=file, dry_run=True)
        assert file.read_bytes() == content


def test_a_later_version_is_refused_by_name(llama, file, out):
    file.write_bytes(file.read_bytes().replace(b'version\\": 1', b'version\\": 9'))
    with pytest.raises(SourceError, match="format version 9"):
        convert_model(llama, out, statistics=file)


def test_it_is_refused_where_it_would_be_of_no_use(llama, out):
    with pytest.raises(OptionError, match="uses no --statistics"):
        convert_model(llama, out, method="rtn", statistics=out.with_name("file"))
    with pytest.raises(OptionError, match="would be inside the checkpoint"):
        convert_model(llama, out, statistics=out / "file")


def test_it_may_lie_in_the_sources_folder(llama, tmp_path, out):
    (llama / "model.safetensors").rename(llama / "weights.safetensors")
    options = {"statistics": llama / "statistics.safetensors", "check": False}
    convert_model(llama, tmp_path / "first", **options)
    assert any("Reusing" in note for note in convert_model(llama, out, 3, **options).notes)
