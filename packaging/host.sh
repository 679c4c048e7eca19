# shellcheck shell=bash disable=SC2034
# What the packages may ask of the machine that runs them: no more than Ubuntu 22.04 has.

# These stay the machine's own, because the NVIDIA driver is loaded into the daemon and was
# installed for them. Every other library is bundled.
HOST_LIBRARIES='^(ld-linux[^.]*|lib(c|dl|m|pthread|resolv|rt|gcc_s|stdc\+\+))\.so\.[0-9]+$'

# The newest symbol versions of those libraries.
declare -A NEWEST=([GLIBC]=2.35 [GLIBCXX]=3.4.30 [CXXABI]=1.3.13 [GCC]=12.0.0)

# Where the bundled ones are, from the prefix. Not under lib, which `pip install --target` drops.
BUNDLE=libexec/kvloft
