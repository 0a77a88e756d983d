//! Custom resources, the names of labels, annotations and resources, and readers of Kubernetes objects.

pub mod admitted;
pub mod gpu_node;
pub mod gpu_workload;
pub mod names;
pub mod pods;
pub mod scheduling;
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
