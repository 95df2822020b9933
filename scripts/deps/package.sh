# shellcheck shell=bash
# Without its own llvm-objcopy, LLVM 19's bundler runs whichever is on PATH, and writes other bytes.
apt_install llvm-19
# What edits a shrunk library afterwards, and what makes and installs wheels.
apt_install patchelf elfutils zip unzip python3-venv
unpack_wheels lief 'lief>=0.17,<2'
# What writes a core dump, and what sets a file's access list, attributes and capabilities.
apt_install gdb acl attr libcap2-bin
# An nvcc that has `--concat` and Tile kernels.
unpack_wheels cuda135 'nvidia-cuda-nvcc==13.5.*' 'nvidia-cuda-crt==13.5.*' 'nvidia-cuda-runtime==13.5.*' \
  'nvidia-cuda-cuobjdump==13.5.*' 'nvidia-cuda-tileiras==13.5.*' 'nvidia-cuda-cccl==13.3.5.*' 'nvidia-nvvm==13.5.*'
# What copies, unpacks and installs container images, split wheels and conda packages.
apt_install skopeo umoci zstd
unpack_wheels uv 'uv>=0.9,<1'
unpack_conda micromamba 'micromamba>=2,<3'
