name: tests

on:
  push:
    branches: [main]
  pull_request:

jobs:
  apple-silicon:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test

  apple-silicon-figures:
    runs-on: macos-15
    timeout-minutes: 60
    env:
      MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
    defaults:
      run:
        shell: bash  # With pipefail.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/setup test
      - name: Device
        run: .venv/bin/python -c "import mlx.core as mx; print(mx.default_device(), mx.device_info())"
      - name: Speed
        run: |
          .venv/bin/python -m scripts.benchmark_speed "$MODEL" --methods rtn imatrix gptq --repeats 1 |
            tee -a "$GITHUB_STEP_SUMMARY"
          echo >> "$GITHUB_STEP_SUMMARY"
      - name: Quality
        run: |
          .venv/bin/python -m scripts.benchmark_quality "$MODEL" "$RUNNER_TEMP/quality" --only "bits 4" |
            tee -a "$GITHUB_STEP_SUMMARY"
          echo >> "$GITHUB_STEP_SUMMARY"
      - name: Memory
        run: .venv/bin/python -m scripts.benchmark_memory "$MODEL" --context 8192 | tee -a "$GITHUB_STEP_SUMMARY"

  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y espeak-ng libopenblas0
      - run: .ci/run
