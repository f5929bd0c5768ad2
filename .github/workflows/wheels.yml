name: Wheels

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build the sdist, and the wheel from it
        run: python -m pip install build wheel && python -m build
      - name: Tag the wheel for every Linux, since the kernels link to no library
        if: runner.os == 'Linux'
        run: python -m wheel tags --remove --platform-tag "manylinux_2_17_$(uname -m)" dist/*.whl
      - name: Check that the wheel has working kernels
        run: |
          python -m pip install -r requirements/runtime.txt
          python -m pip install --no-deps dist/*.whl
          ovspec inspect | grep "ovspec kernels"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist
