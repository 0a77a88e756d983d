# shellcheck shell=bash
# One-layer images, put together from what was built here and imported on every node.

add_program() {
    local root=$1 program=$2 target=$3 library
    command install -D "$program" "$root$target"
    for library in $(ldd "$program" | grep -o '/[^ ]*'); do
        command install -D "$library" "$root$library"
    done
}

add_busybox() {
    local root=$1 busybox applet
    busybox=$(find "$DEBIAN" -type f -path '*/bin/busybox' -print -quit)
    command install -D "$busybox" "$root/bin/busybox"
    for applet in sh sleep true env cat; do ln -s busybox "$root/bin/$applet"; done
}

# import_image NAME ROOT CONFIG, where CONFIG is the image's runtime configuration as JSON.
import_image() {
    local name=$1 root=$2 config=$3 digest architecture node
    tar -C "$root" -cf "$root.tar" .
    digest=$(sha256sum "$root.tar" | cut -d' ' -f1)
    architecture=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
    (
        cd "$root/.." || exit
        printf '{"os": "linux", "architecture": "%s", "config": %s, "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' \
            "$architecture" "$config" "$digest" >config.json
        printf '[{"RepoTags": ["%s"], "Config": "config.json", "Layers": ["%s"]}]' "$name" "${root##*/}.tar" >manifest.json
        tar -cf image.tar manifest.json config.json "${root##*/}.tar"
    )
    for node in "$STATE"/node-*; do
        on "${node##*/}" ctr --namespace k8s.io images import "$root/../image.tar" >/dev/null
    done
}

# load_migfit_image BINARY TAG, with the same contents and settings as deploy/Dockerfile gives.
load_migfit_image() {
    local root=$STATE/images/migfit
    add_program "$root" "$1" /usr/local/bin/migfit
    strip "$root/usr/local/bin/migfit"
    import_image "migfit:$2" "$root" '{"Env": ["PATH=/usr/local/bin:/bin"], "User": "65532:65532", "Entrypoint": ["migfit"]}'
    rm -r "$root" "$root.tar"
}

load_images() {
    local work=$STATE/images version path='"PATH=/usr/local/bin:/bin"'
    add_busybox "$work/busybox"
    import_image busybox:test "$work/busybox" "{\"Env\": [$path], \"Cmd\": [\"sleep\", \"86400000\"]}"

    version=$("$BUILD/migfit" --version | cut -d' ' -f2)
    load_migfit_image "$BUILD/migfit" "$version"

    # The agent knows a JAX process by the files that it maps, so the stand-in lies in a folder of JAX's name.
    add_busybox "$work/job"
    add_program "$work/job" "$BUILD/sim-job" /opt/jaxlib/stand-in
    ln -s /opt/jaxlib/stand-in "$work/job/bin/train"
    import_image stand-in:1.0 "$work/job" "{\"Env\": [$path], \"Entrypoint\": [\"train\"]}"
    import_image stand-in-baked:1.0 "$work/job" \
        "{\"Env\": [$path, \"XLA_PYTHON_CLIENT_PREALLOCATE=true\", \"XLA_CLIENT_MEM_FRACTION=0.95\"], \"Entrypoint\": [\"train\"]}"
    rm -r "$work"
}

# This machine's Python with the stand-in for JAX, which it finds only through the image's own PYTHONPATH.
load_python_image() {
    local root=$STATE/images/python program library module
    program=$(python3 -c 'import os, sys; print(os.path.realpath(sys.executable))')
    library=$(python3 -c 'import os; print(os.path.dirname(os.path.realpath(os.__file__)))')
    add_busybox "$root"
    add_program "$root" "$program" "$program"
    ln -s "$program" "$root/bin/python"
    for module in "$library"/lib-dynload/_{ctypes,socket,struct}.*; do
        [ ! -e "$module" ] || add_program "$root" "$module" "$module"
    done
    mkdir -p "$root$library/lib-dynload" "$root/opt"
    cp -rL "$library"/{*.py,collections,ctypes,encodings,importlib,json} "$root$library"
    [ ! -d "$library/re" ] || cp -r "$library/re" "$root$library"
    cp -r "$REPO/tests/sim/python" "$root/opt/lab"
    add_program "$root" "$BUILD/libnvidia_ml.so" /opt/lab/jaxlib/backend.so
    import_image stand-in-python:1.0 "$root" '{"Env": ["PATH=/bin", "PYTHONPATH=/opt/lab"], "Entrypoint": ["python", "-m", "train"]}'
    rm -r "$STATE/images"
}
