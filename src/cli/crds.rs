use anyhow::Result;
use kube::CustomResourceExt;

use crate::api::gpu_node::GpuNode;
use crate::api::gpu_workload::GpuWorkload;

pub fn run() -> Result<()> {
    super::print(&super::to_yaml(&[GpuNode::crd(), GpuWorkload::crd()])?)
}
