//! What a namespace's annotations say for all its workloads.

use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

use crate::api::names;
use crate::policy::{Policy, parse_max_slowdown};
use crate::text::one_line;

/// A GpuWorkload's spec outranks these.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NamespaceDefaults {
    pub policy: Option<Policy>,
    pub max_slowdown: Option<f64>,
    pub shrinks_servers: bool,
    /// One for each value that could not be read. A pod that was left unchanged for that could
    /// wait for ever, so it is sized as if the annotation were not there.
    pub warnings: Vec<String>,
}

impl NamespaceDefaults {
    pub fn of(namespace: &Namespace) -> Self {
        let mut defaults = Self::default();
        defaults.policy = defaults.read(namespace, names::POLICY, Policy::NAMES, |text| {
            text.parse().ok()
        });
        defaults.max_slowdown = defaults.read(
            namespace,
            names::MAX_SLOWDOWN,
            "a number of at least 1",
            parse_max_slowdown,
        );
        let as_bool = |text: &str| text.to_ascii_lowercase().parse().ok();
        defaults.shrinks_servers =
            defaults.read(namespace, names::SHRINK_SERVERS, "true or false", as_bool) == Some(true);
        defaults
    }

    fn read<T>(
        &mut self,
        namespace: &Namespace,
        key: &str,
        expected: &str,
        parse: fn(&str) -> Option<T>,
    ) -> Option<T> {
        let text = namespace.annotations().get(key)?;
        let value = parse(text.trim());
        if value.is_none() {
            let text = one_line(text, 40);
            self.warnings.push(format!(
                "the namespace's annotation {key} is {text:?}, not {expected}, so it is ignored"
            ));
        }
        value
    }
}
