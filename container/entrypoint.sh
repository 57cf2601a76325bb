#!/bin/sh
# Run bidsmvpa as any user, with a read-only root and no HOME.
set -eu
prefix=/opt/bidsmvpa

# The kernels were compiled for x86-64-v3 at build time. On a CPU without these flags, numba compiles them again.
flags=$(grep -m1 '^flags' /proc/cpuinfo || true)
export NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=
for flag in avx2 bmi1 bmi2 f16c fma abm movbe; do
    case "$flags " in *" $flag "*) ;; *) unset NUMBA_CPU_NAME NUMBA_CPU_FEATURES ;; esac
done

# numba and Matplotlib read their caches only from a writable directory.
for parent in "${TMPDIR:-/tmp}" /tmp /dev/shm /var/tmp; do
    temp_directory=$(mktemp -d "$parent/bidsmvpa.XXXXXX" 2>/dev/null) && break
done
if [ -z "$temp_directory" ]; then
    echo "Error: no temporary directory is writable. Add --tmpfs /tmp, or set TMPDIR." >&2
    exit 73
fi
trap 'rm -rf "$temp_directory"' EXIT
cp -R "$prefix/cache/." "$temp_directory"
export NUMBA_CACHE_DIR="$temp_directory/numba" MPLCONFIGDIR="$temp_directory/matplotlib" TMPDIR="$temp_directory"

# Apptainer inherits the host's environment variables.
unset PYTHONPATH PYTHONHOME
export PYTHONNOUSERSITE=1 PYTHONSAFEPATH=1

# Run in the background, so that the shell handles signals while it waits.
"$prefix/bin/python" -m bidsmvpa "$@" &
trap 'kill $!; wait $!; exit 143' TERM
trap 'kill $!; wait $!; exit 130' INT
wait $!
