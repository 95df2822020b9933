# shellcheck shell=bash
# The Slurm that the cluster test starts by itself, and `script`, which gives the progress test a terminal.
apt_install make slurmctld slurmd slurm-client bsdutils
# The remote cache's server is only unpacked, since installing it would start it. openssl makes its certificates.
unpack_debs nginx nginx
apt_install ccache openssl
# Debian 12's make and ninja are too old for the jobserver's named pipe.
unpack_conda build-tools 'make>=4.4' 'ninja>=1.13'
