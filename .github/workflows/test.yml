name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: ruff, mypy and the import contracts
        run: scripts/lint
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Allow user namespaces on this runner
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install a bubblewrap with overlays
        run: |
          "$CONDA/bin/conda" create -qyp "$RUNNER_TEMP/bwrap" --override-channels -c conda-forge bubblewrap
          sudo ln -s "$RUNNER_TEMP/bwrap/bin/bwrap" /usr/local/bin/bwrap
      - name: The tests, as the runner's ordinary user
        run: scripts/test
        env:
          TEST_BACKENDS: bubblewrap,docker
  macos:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: scripts/sandbox doctor --backend seatbelt
      - run: scripts/test tests/conformance tests/backends/seatbelt/test_{backend,profile}.py tests/policy
