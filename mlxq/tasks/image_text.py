"""Models that write text about images or sound. Text alone runs through them here."""

from mlxq.arch.advice import tower_layers
from mlxq.arch.origin import Origin
from mlxq.nn._modules import weighted_layers
from mlxq.tasks.generation import Generation
from mlxq.tasks.task import Task

_USAGE = """\
from mlx_vlm import apply_chat_template, generate, load

MODEL = ""
model, processor = load(MODEL)
images = []  # Paths or URLs.
prompt = apply_chat_template(processor, model.config, "Hello!", num_images=len(images))
print(generate(model, processor, prompt, images or None, max_tokens=32).text)"""


class ImageText(Generation):
    name, precedence, usage = "image-text-to-text", 30, _USAGE

    @classmethod
    def claim(cls, origin: Origin) -> Task | None:
        if (origin.mlx_lm and not origin.has_tower) or not origin.mlx_vlm:
            return None
        module = origin.vlm_module
        has_towers = tower_layers(module, weighted_layers(module))
        return cls(origin, origin.mlx_vlm) if has_towers else None


TASK = ImageText
