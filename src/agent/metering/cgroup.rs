//! Finds the container that a process belongs to.

/// The start of a container's ID. It also names the container's run.
pub type RunId = String;

/// From the text of `/proc/PID/cgroup`, or from a container status's `containerID`.
///
/// Runtimes and cgroup drivers all spell the path differently, but each ends it with the ID. Where the node
/// is itself a container, its own ID comes earlier.
pub fn run_id(text: &str) -> Option<RunId> {
    let ids = text.lines().filter_map(|line| {
        let mut ids = line
            .split(|c: char| !c.is_ascii_hexdigit())
            .filter(|word| word.len() == 64);
        Some((line.len(), ids.next_back()?))
    });
    ids.max().map(|(_, id)| id[..16].to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_container_is_found_under_every_runtime() {
        let (id, node) = ("0123456789abcdef".repeat(4), "f".repeat(64));
        let uid = "6f1c2d3e-aaaa-bbbb-cccc-0123456789ab";
        for text in [
            format!("0::/kubepods.slice/kubepods-pod{uid}.slice/cri-containerd-{id}.scope"),
            format!(
                "9:devices:/kubepods.slice/kubepods-besteffort-pod{uid}.slice/crio-{id}.scope/container"
            ),
            format!("12:rdma:/\n11:memory:/kubepods/burstable/pod{uid}/{id}\n0::/\n"),
            format!("4:cpu:/kubepods-besteffort-pod{uid}.slice:cri-containerd:{id}"),
            format!("3:cpu:/docker/{node}/kubepods/pod{uid}/{id}\n0::/docker/{node}"),
            format!("0::/../crio-{id}.scope"),
            format!("containerd://{id}"),
        ] {
            assert_eq!(run_id(&text).as_deref(), Some("0123456789abcdef"), "{text}");
        }
        assert_eq!(run_id("0::/user.slice/session-3.scope"), None);
    }
}
