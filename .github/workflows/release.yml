name: Release

on:
  workflow_dispatch:
    inputs:
      kernel:
        description: A kernel's folder, or nothing for all kernels
        type: string
      upload:
        description: Upload to the Hub, with the secret HF_TOKEN
        type: boolean
        default: false

permissions:
  contents: read

concurrency: release

jobs:
  kernels:
    runs-on: ubuntu-latest
    outputs:
      folders: ${{ steps.list.outputs.folders }}
    steps:
      - uses: actions/checkout@v5
      - id: list
        env:
          KERNEL: ${{ inputs.kernel }}
        run: |
          folders=$(printf '%s\n' */build.toml |
            jq -Rnc '[inputs | split("/")[0] | select(env.KERNEL == "" or . == env.KERNEL)]')
          if [ "$folders" = "[]" ]; then
            echo "The input 'kernel' is no folder with a build.toml" >&2
            exit 1
          fi
          echo "folders=$folders" >>"$GITHUB_OUTPUT"

  release:
    needs: kernels
    # A compiled kernel needs several builds of torch and CUDA, so name a runner with a large disk in this variable.
    runs-on: ${{ vars.RELEASE_RUNNER || 'ubuntu-latest' }}
    strategy:
      fail-fast: false
      matrix:
        kernel: ${{ fromJSON(needs.kernels.outputs.folders) }}
    defaults:
      run:
        shell: bash
        working-directory: ${{ matrix.kernel }}
    steps:
      - uses: actions/checkout@v5
      - uses: cachix/install-nix-action@v31
      - uses: cachix/cachix-action@v16
        with:
          name: huggingface

      # The pinned builder checks the config, compiles, and checks each variant's layout, op names, ABI and loading.
      - name: Build every variant
        run: nix run -L .#build-and-copy

      - name: Run the kernels_ci tests against the build
        run: nix run -L .#ci-test

      - name: Run all the tests that need no GPU against the build
        run: nix develop -L .#test --command python3 -P -m pytest tests -n auto
        env:
          PYTHONDONTWRITEBYTECODE: 1 # into the build, which other workers hash

      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.kernel }}
          path: ${{ matrix.kernel }}/build

      - name: Upload to the repo in build.toml
        if: inputs.upload
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: nix run -L .#build-and-upload
