{
  description = "kernel-builder's interface with nothing behind it, since the real one needs nixpkgs to evaluate";

  outputs =
    { self }:
    let
      inherit (builtins) fromTOML listToAttrs readFile;
      each = names: f: listToAttrs (map (name: { inherit name; value = f name; }) names);
      eachSystem = each [ "aarch64-darwin" "aarch64-linux" "x86_64-linux" ];

      # Names in nixpkgs or in the builder's overlay. A flake that asks for another fails to evaluate.
      python = each [
        "hypothesis" "kernels" "matplotlib" "numpy" "packaging" "pytest-xdist" "rich" "typer" "wheel"
      ] (name: name);
    in
    {
      lib.genKernelFlakeOutputs =
        { self, path, pythonCheckInputs ? _: [ ], pythonNativeCheckInputs ? _: [ ], torchVersions ? null, doGetKernelCheck ? true }:
        let
          inherit (fromTOML (readFile (path + "/build.toml"))) general;
          output = system: name: derivation {
            inherit system;
            name = "${general.name}-${name}";
            builder = "/bin/false";
            repo = general.hub.repo-id;
            checkInputs = pythonCheckInputs python;
          };
        in
        {
          packages = eachSystem (
            system: each [ "default" "bundle" "build-and-copy" "build-and-upload" "ci" "ci-test" ] (output system)
          );
          devShells = eachSystem (system: each [ "default" "test" ] (output system));
        };
    };
}
