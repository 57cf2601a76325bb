#!/usr/bin/env bash
# Build the image with buildah, run it as an unknown user on read-only input, and convert it to a SIF.
#
#   sudo container/test.sh WORK_DIR
#
# Requires Debian's buildah, debootstrap, crun and squashfs-tools, and apptainer, micromamba and bidsmvpa on the PATH.
# No image registry is used: the two base images are made with debootstrap and from the host's micromamba.
set -euo pipefail
project_directory=$(realpath "$(dirname "$0")/..")
work_directory=$(realpath -m "${1:?WORK_DIR is required}")
haxby_directory=$project_directory/../shared/data/haxby
mkdir -p "$work_directory" && cd "$work_directory"
export BUILDAH_ISOLATION=chroot
buildah=(buildah --root "$work_directory/store" --runroot "$work_directory/run" --storage-driver vfs)

# create_image TAG SOURCE DESTINATION
create_image() {
    local container
    container=$("${buildah[@]}" from scratch)
    "${buildah[@]}" add -q "$container" "$2" "$3"
    "${buildah[@]}" commit -q --rm "$container" "$1"
}

if ! "${buildah[@]}" inspect localhost/debian-base:trixie &>/dev/null; then
    debootstrap --variant=minbase --include=ca-certificates trixie rootfs >debootstrap.log
    rm -rf rootfs/var/cache/apt/archives/*.deb rootfs/var/lib/apt/lists/* # Debian's own images omit these too.
    create_image localhost/debian-base:trixie rootfs /
fi
create_image localhost/micromamba "$(realpath "$(command -v micromamba)")" /bin/micromamba

# pip and micromamba use the host's certificates, through mounts that leave the Dockerfile unchanged.
printf '[global]\ncert = /run/host-ca.crt\n' >pip.conf
printf 'ssl_verify: /run/host-ca.crt\n' >mambarc
"${buildah[@]}" build --pull-never \
    --build-arg BASE_IMAGE=localhost/debian-base:trixie --build-arg MICROMAMBA_IMAGE=localhost/micromamba \
    -v "${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}:/run/host-ca.crt:ro" \
    -v "$work_directory/pip.conf:/etc/pip.conf:ro" -v "$work_directory/mambarc:/root/.mambarc:ro" \
    -t localhost/bidsmvpa "$project_directory" >build.log

rm -rf out host image.tar bidsmvpa.sif
mkdir -m 777 out
container=$("${buildah[@]}" from --pull-never localhost/bidsmvpa)
container_root=$("${buildah[@]}" mount "$container")
size_mib=$(du -sm "$container_root" | cut -f1)
if ((size_mib * 1048576 >= 1200000000)); then
    echo "The image has $size_mib MiB, which exceeds the limit of 1.2 GB." >&2
    exit 1
fi
entrypoint=$("${buildah[@]}" inspect --type image --format '{{index .OCIv1.Config.Entrypoint 0}}' localhost/bidsmvpa)

# run_in_container DATA_DIR ARGUMENT...
# The user can write only to temporary directories, and has no HOME and no network. PYTHONPATH shadows numpy, as a
# host's can under Apptainer.
mkdir -p host_packages && echo 'raise SystemExit("numpy was imported from PYTHONPATH")' >host_packages/numpy.py
run_in_container() {
    unshare --net "${buildah[@]}" run --user 12345:12345 --env HOME=/nonexistent --env PYTHONPATH=/host_packages \
        -v "$work_directory/host_packages:/host_packages:ro" -v "$work_directory/out:/out" -v "$1:/data:ro" \
        "$container" -- "$entrypoint" "${@:2}"
}
compare_scores() { diff <(cat "out/$1"/sub-*/func/*_scores.tsv) <(cat "host/$1"/sub-*/func/*_scores.tsv); }

run_in_container "$work_directory/host_packages" --demo /out/demo
bidsmvpa --demo host/demo >/dev/null 2>&1
compare_scores demo/out
if [[ -d $haxby_directory ]]; then
    time run_in_container "$(realpath "$haxby_directory")" /data /out/haxby participant -d /data/derivatives/slice
    bidsmvpa "$haxby_directory" host/haxby participant -d "$haxby_directory/derivatives/slice" >/dev/null 2>&1
    compare_scores haxby
else
    echo "Skipping Haxby: $haxby_directory does not exist."
fi
[[ -z $(find "$container_root" -user 12345) ]]
"${buildah[@]}" rm "$container" >/dev/null

"${buildah[@]}" push -q localhost/bidsmvpa docker-archive:image.tar
apptainer build bidsmvpa.sif docker-archive:image.tar
echo "The image ($size_mib MiB) gives the host's scores, and is converted to $work_directory/bidsmvpa.sif."
