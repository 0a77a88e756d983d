//! The Container Device Interface: how a runtime gives a container its device without NVIDIA's
//! runtime.

mod spec;
mod spec_files;
mod vendor_spec;

pub use self::spec::qualified_name;
pub use self::spec_files::{SpecFiles, has_management_spec};
