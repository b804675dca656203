{
  description = "hydra: attention for serving and training LLMs";

  inputs.kernel-builder.url = "github:huggingface/kernels/8ac69fc542a4306eade0759ef7c45b4f2ae57df0";

  outputs =
    { self, kernel-builder }:
    kernel-builder.lib.genKernelFlakeOutputs {
      inherit self;
      path = ./.;
      pythonCheckInputs = ps: [
        ps.hypothesis
        ps.kernels
        ps.numpy
        # The rest is for the monorepo's `scripts/run`, in the development shell.
        ps.matplotlib
        ps.packaging
        ps.pytest-xdist
        ps.rich
        ps.typer
        ps.wheel
      ];
    };
}
