//! The custom resources, and the public names of labels and annotations.

pub mod admitted;
pub mod card_problem;
pub mod decision;
pub mod device_label;
pub mod gpu_node;
pub mod gpu_operator;
pub mod gpu_workload;
pub mod kueue;
mod lenient;
pub mod names;
pub mod pricing;
pub mod size;

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::gpu_node::GpuNode;
    use super::gpu_workload::GpuWorkload;

    #[test]
    fn stored_v1alpha1_objects_open_whole() {
        let stored: Value =
            serde_json::from_str(include_str!("../../tests/stored/resources-v1alpha1.json"))
                .unwrap();
        let workload: GpuWorkload = from_value(stored["gpuWorkload"].clone()).unwrap();
        let node: GpuNode = from_value(stored["gpuNode"].clone()).unwrap();
        assert_eq!(json!({"gpuWorkload": workload, "gpuNode": node}), stored);
    }
}
