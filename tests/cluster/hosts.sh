# shellcheck shell=bash
# Hosts: each is a pair of network and mount namespaces, kept alive by a sleeping anchor process.

SUBNET=10.77

await() {
    local give_up=$((SECONDS + 120))
    until "$@" >/dev/null 2>&1; do
        [ $SECONDS -lt $give_up ] || fail "gave up waiting for: $* (logs are under $STATE)"
        sleep "${pause:-0.1}"
    done
}

# Each start of kubectl takes processor time from what it waits for.
await_kubectl() {
    pause=0.5 await on control kubectl "$@"
}

anchor() {
    cat "$STATE/$1/anchor.pid" 2>/dev/null || fail "no host $1 is up in $STATE"
}

on() {
    local pid
    pid=$(anchor "$1")
    nsenter --target "$pid" --net --mount --wd="$PWD" -- "${@:2}"
}

start_daemon() {
    local host=$1 program=$2
    setsid nsenter --target "$(anchor "$host")" --net --mount -- "${@:2}" </dev/null >>"$STATE/$host/$program.log" 2>&1 &
    echo $! >"$STATE/$host/$program.pid"
}

# Host N is 10.77.N.1. Its pods join its bridge, and all bridges form one Ethernet segment.
add_host() {
    local host=$1 number=$2
    mkdir "$STATE/$host"
    setsid unshare --net --mount --propagation private sleep infinity </dev/null >/dev/null 2>&1 &
    echo $! >"$STATE/$host/anchor.pid"
    await grep -qx sleep "/proc/$!/comm"
    readlink "/proc/$!/ns/net" >"$STATE/$host/netns"
    # Without a fixed address a bridge changes its own as pods come and go.
    on "$host" ip -batch - <<END
link set lo up
link add pods address 02:4d:00:00:00:$(printf %02x "$number") type bridge
address add $SUBNET.$number.1/16 dev pods
link set pods up
END
    [ "$host" != control ] || return 0
    on control ip link add "$host" type veth peer name uplink netns "$(anchor "$host")"
    on control ip link set "$host" master pods up
    on "$host" ip link set uplink master pods up
}

# Gives a host its own copy of a folder.
overlay() {
    local host=$1 path=$2 own=$STATE/$1/files
    mkdir -p "$own"/{upper,work}"$path"
    on "$host" mount -t overlay overlay -o "lowerdir=$path,upperdir=$own/upper$path,workdir=$own/work$path" "$path"
}

# Gives a node its own copy of each path that a kubelet and containerd write, leaving the machine's alone.
isolate_files() {
    local node=$1 own=$STATE/$1/files path
    mkdir -p "$own"/sysctl
    on "$node" mount -t tmpfs tmpfs /run
    for path in /var/lib /etc; do
        overlay "$node" $path
    done
    for path in /var/lib/kubelet /var/lib/migfit /var/log /run/nvidia-sim; do
        mkdir -p "$own$path"
        on "$node" mount --bind -o X-mount.mkdir "$own$path" "$path"
    done
    for path in /proc/sys/{vm/{overcommit_memory,panic_on_oom},kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}}; do
        [ -e "$path" ] || continue
        cat "$path" >"$own/sysctl/${path##*/}"
        on "$node" mount --bind "$own/sysctl/${path##*/}" "$path"
    done
    on "$node" mount --make-rshared /
}

cgroup_of() {
    echo "$(basename "$STATE")-$1"
}

add_cgroup() {
    local name root=/sys/fs/cgroup controller hierarchy setting
    name=$(cgroup_of "$1")
    if [ -e $root/cgroup.controllers ]; then
        for controller in cpu cpuset memory pids hugetlb; do
            grep -qw $controller $root/cgroup.controllers || continue
            echo "+$controller" >$root/cgroup.subtree_control ||
                fail "cannot enable the $controller controller in $root (in a container, use the host's cgroup namespace)"
        done
        mkdir -p "$root/$name"
    else
        for hierarchy in "$root"/*/; do mkdir -p "$hierarchy$name"; done
        for setting in cpuset.cpus cpuset.mems; do
            cat $root/cpuset/$setting >"$root/cpuset/$name/$setting"
        done
    fi
}

# Daemons are in a host's network namespace, and containers in a node's cgroup. Nothing else is in either.
processes_of() {
    local host=$1 netns
    netns=$(cat "$STATE/$host/netns" 2>/dev/null) || return 0
    # Namespace numbers are reused, so this one is ours only while the anchor still holds it.
    if grep -qxs sleep "/proc/$(anchor "$host")/comm" && [ "$(readlink "/proc/$(anchor "$host")/ns/net")" = "$netns" ]; then
        find /proc/[0-9]*/ns/net -maxdepth 0 -lname "${netns//[][]/?}" 2>/dev/null | cut -d/ -f3 || true
    fi
    cgroups_of "$host" | while read -r group; do cat "$group/cgroup.procs" 2>/dev/null || true; done
}

cgroups_of() {
    local name
    name=$(cgroup_of "$1")
    find /sys/fs/cgroup/{,*/}"$name" -depth -type d 2>/dev/null || true
}

remove_hosts() {
    local folder host
    for folder in "$STATE"/node-* "$STATE/control"; do
        host=${folder##*/}
        for _ in $(seq 50); do
            processes_of "$host" | sort -u | xargs -r kill -9 2>/dev/null || true
            cgroups_of "$host" | xargs -r rmdir 2>/dev/null && break
            sleep 0.1
        done
    done
}
