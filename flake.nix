{
  description = "hub-kernels: fast GPU kernels for the Hugging Face Hub";

  inputs.kernel-builder.url = "github:huggingface/kernels/8ac69fc542a4306eade0759ef7c45b4f2ae57df0";

  outputs =
    { self, kernel-builder }:
    let
      inherit (builtins) attrNames filter head listToAttrs mapAttrs pathExists readDir;

      entries = readDir ./.;
      isKernel = name: entries.${name} == "directory" && pathExists (./. + "/${name}/build.toml");
      names = filter isKernel (attrNames entries);

      # Each kernel's own flake says how it is built.
      kernels = listToAttrs (
        map (name: {
          inherit name;
          value = (import (./. + "/${name}/flake.nix")).outputs { inherit self kernel-builder; };
        }) names
      );
      first = kernels.${head names};
      eachKernel = select: mapAttrs (_: select) kernels;
    in
    {
      # `packages` must be flat, so `.#hydra` is there and `.#hydra.build-and-copy` is in `legacyPackages`.
      packages = mapAttrs (system: _: eachKernel (kernel: kernel.packages.${system}.bundle)) first.packages;
      legacyPackages = mapAttrs (system: _: eachKernel (kernel: kernel.packages.${system})) first.packages;
      devShells = mapAttrs (
        system: shells: eachKernel (kernel: kernel.devShells.${system}.default) // { inherit (shells) default; }
      ) first.devShells;
    };
}
