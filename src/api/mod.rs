//! Custom resources, the names of labels, annotations and resources, and readers of Kubernetes objects.

pub mod admitted;
pub mod failures;
pub mod gpu_node;
pub mod gpu_workload;
pub mod history;
pub mod names;
pub mod owner;
pub mod pods;
pub mod scheduling;
pub mod trim;
pub mod watch;

/// At most `limit` characters of a user's text, on one line.
pub fn one_line(text: &str, limit: usize) -> String {
    let mut chars = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut line: String = chars.by_ref().take(limit).collect();
    if chars.next().is_some() {
        line.push_str("...");
    }
    line
}

/// The HTTP status with which the API server refused a call.
pub fn refusal(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::gpu_node::GpuNode;
    use super::gpu_workload::GpuWorkload;

    #[test]
    fn stored_v1alpha1_objects_open_whole() {
        let stored: Value =
            serde_json::from_str(include_str!("../../tests/stored/resources-v1alpha1.json")).unwrap();
        let workload: GpuWorkload = from_value(stored["gpuWorkload"].clone()).unwrap();
        let node: GpuNode = from_value(stored["gpuNode"].clone()).unwrap();
        assert_eq!(json!({"gpuWorkload": workload, "gpuNode": node}), stored);
    }
}
