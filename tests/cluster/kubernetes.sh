# shellcheck shell=bash
# The control plane and the nodes.

API_HOST=$SUBNET.0.1
ETCD=http://127.0.0.1:2379
API_SERVICE=10.96.0.1

write_credentials() {
    local token
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" >"$STATE/tokens.csv"
    local new_certificate=(openssl req -x509 -days 30) owner
    for owner in ca api; do openssl ecparam -name prime256v1 -genkey -noout -out "$STATE/$owner.key"; done
    "${new_certificate[@]}" -subj /CN=test-ca -key "$STATE/ca.key" -out "$STATE/ca.crt" 2>/dev/null
    "${new_certificate[@]}" -subj /CN=test-api -key "$STATE/api.key" -out "$STATE/api.crt" \
        -CA "$STATE/ca.crt" -CAkey "$STATE/ca.key" -addext basicConstraints=CA:FALSE \
        -addext "subjectAltName=IP:$API_HOST,IP:$API_SERVICE" 2>/dev/null
    (umask 077 && cat >"$KUBECONFIG") <<END
kind: Config
apiVersion: v1
current-context: test
contexts:
  - {name: test, context: {cluster: test, user: admin}}
clusters:
  - {name: test, cluster: {server: "https://$API_HOST", certificate-authority: "$STATE/ca.crt"}}
users:
  - {name: admin, user: {token: "$token"}}
END
}

# There is no kube-proxy: the API server holds its Service's address itself, and calls webhooks at their pods.
start_apiserver() {
    local admission=()
    [ ! -e "$STATE/admission.json" ] || admission=(--admission-control-config-file="$STATE/admission.json")
    start_daemon control kube-apiserver "${admission[@]}" \
        --etcd-servers=$ETCD \
        --advertise-address="$API_HOST" --secure-port=443 \
        --service-cluster-ip-range=${API_SERVICE%.*}.0/24 --enable-aggregator-routing \
        --tls-cert-file="$STATE/api.crt" --tls-private-key-file="$STATE/api.key" \
        --service-account-issuer=https://kubernetes.default.svc \
        --service-account-key-file="$STATE/api.key" --service-account-signing-key-file="$STATE/api.key" \
        --token-auth-file="$STATE/tokens.csv" --authorization-mode=RBAC \
        --allow-privileged --kubelet-preferred-address-types=InternalIP
    await_kubectl get --raw /readyz
}

# Kueue reads a certificate for its metrics from a fixed path, even if it serves none.
start_kueue() {
    local folder
    [ -x "$1/kueue" ] || fail "there is no program $1/kueue"
    overlay control /etc
    for folder in "$STATE/kueue-certificate" /etc/kueue/metrics/certs; do
        on control install -D "$STATE/api.crt" "$folder/tls.crt"
        on control install "$STATE/api.key" "$folder/tls.key"
    done
    PATH=$1:$PATH start_daemon control kueue --config="$STATE/kueue.yaml"
}

# The API server is killed, and is back after that many seconds.
restart_apiserver() {
    kill -9 "$(cat "$STATE/control/kube-apiserver.pid")"
    sleep "$1"
    # A Service sends no one to a server that is not ready, which refuses everyone until it has read the roles.
    on control ip address delete $API_SERVICE/32 dev lo
    start_apiserver
    on control ip address add $API_SERVICE/32 dev lo
}

start_control_plane() {
    add_host control 0
    on control ip address add $API_SERVICE/32 dev lo
    write_credentials
    start_daemon control etcd --data-dir="$STATE/control/etcd" --unsafe-no-fsync \
        --listen-client-urls=$ETCD --advertise-client-urls=$ETCD
    start_apiserver
    local alone=(--kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0)
    start_daemon control kube-scheduler "${alone[@]}"
    start_daemon control kube-controller-manager "${alone[@]}" \
        --root-ca-file="$STATE/ca.crt" --service-account-private-key-file="$STATE/api.key"
}

# sim-runtime stands where NVIDIA's container runtime does: it adds the driver, then runs runc.
start_containerd() {
    local node=$1 number=$2 home=$STATE/$1
    mkdir -p "$home/cni"
    cat >"$home/cni/pods.conflist" <<END
{
  "cniVersion": "0.4.0",
  "name": "pods",
  "plugins": [{
    "type": "bridge",
    "bridge": "pods",
    "ipam": {
      "type": "host-local",
      "ranges": [[{"subnet": "$SUBNET.0.0/16", "rangeStart": "$SUBNET.$number.2", "rangeEnd": "$SUBNET.$number.254"}]],
      "routes": [{"dst": "$API_SERVICE/32", "gw": "$API_HOST"}]
    }
  }]
}
END
    cat >"$home/containerd.toml" <<END
version = 2
root = "$home/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "busybox:test"
disable_apparmor = true
enable_cdi = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = { bin_dir = "$DEBIAN/usr/lib/cni", conf_dir = "$home/cni" }

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { BinaryName = "$BUILD/sim-runtime" }
END
    start_daemon "$node" containerd --config "$home/containerd.toml"
    await on "$node" ctr version
}

start_kubelet() {
    local node=$1
    cat >"$STATE/$node/kubelet.yaml" <<END
kind: KubeletConfiguration
apiVersion: kubelet.config.k8s.io/v1beta1
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
clusterDNS: [${API_SERVICE%.*}.10] # Nothing serves it. Without one, every pod gets a warning.
cgroupDriver: cgroupfs
cgroupRoot: /$(cgroup_of "$node")
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
evictionHard: {memory.available: 100Mi}
failCgroupV1: false
failSwapOn: false
imageGCHighThresholdPercent: 100
makeIPTablesUtilChains: false
oomScoreAdj: 0
resolvConf: ""
END
    start_daemon "$node" kubelet --config="$STATE/$node/kubelet.yaml" --kubeconfig="$KUBECONFIG" \
        --hostname-override="$node" --node-ip="$SUBNET.${node#node-}.1"
}

restart_kubelet() {
    local pid
    pid=$(cat "$STATE/$1/kubelet.pid")
    kill "$pid"
    await test ! -e "/proc/$pid/exe"
    start_kubelet "$1"
}

# Every process of the node dies, and its cards lose their slices.
reboot_node() {
    local node=$1 boot_id
    for _ in 1 2 3; do
        processes_of "$node" | sort -u | grep -vx "$(anchor "$node")" | xargs -r kill -9 2>/dev/null || true
        sleep 0.3
    done
    gpu "$node" reset
    boot_id=$(mktemp "$STATE/$node/boot-id.XXXX")
    cat /proc/sys/kernel/random/uuid >"$boot_id"
    on "$node" mount --bind "$boot_id" /proc/sys/kernel/random/boot_id
    start_containerd "$node" "${node#node-}"
    start_kubelet "$node"
}

add_driver() {
    on "$1" cp "$BUILD/libnvidia_ml.so" /run/nvidia-sim/libnvidia-ml.so.1
    on "$1" mkdir -p /run/nvidia-sim/proc/driver/nvidia
    on "$1" touch /run/nvidia-sim/proc/driver/nvidia/version
}

# Containers that have the library keep it.
remove_driver() {
    on "$1" rm /run/nvidia-sim/libnvidia-ml.so.1 /run/nvidia-sim/proc/driver/nvidia/version
}

start_node() {
    local number=$1 cards=$2 node=node-$1
    add_host "$node" "$number"
    isolate_files "$node"
    add_cgroup "$node"
    if [ "$cards" != none ]; then
        gpu "$node" init "$node" "$cards"
        add_driver "$node"
    fi
    start_containerd "$node" "$number"
    start_kubelet "$node"
}
