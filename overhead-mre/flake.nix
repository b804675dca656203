{
  description = "overhead-mre: what a kernel call costs on the host";

  inputs.kernel-builder.url = "github:huggingface/kernels/8ac69fc542a4306eade0759ef7c45b4f2ae57df0";

  outputs =
    { self, kernel-builder }:
    kernel-builder.lib.genKernelFlakeOutputs {
      inherit self;
      path = ./.;
      pythonCheckInputs = ps: [
        ps.kernels
        ps.numpy
        # The rest is for the monorepo's `scripts/run`, in the development shell.
        ps.hypothesis
        ps.matplotlib
        ps.packaging
        ps.pytest-xdist
        ps.rich
        ps.typer
        ps.wheel
      ];
    };
}
