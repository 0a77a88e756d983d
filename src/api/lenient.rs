//! Reads what the API server lets through. One object that cannot be read would stop a whole watch.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The API server takes a number this near to a whole one for an integer, and stores it as it came.
const ROUNDING_ERROR: f64 = 1e-9;

/// A value that cannot be read counts as absent.
pub fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: DeserializeOwned + Default,
{
    Ok(read(Value::deserialize(deserializer)?).unwrap_or_default())
}

/// An item that cannot be read is left out.
pub fn readable_items<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: DeserializeOwned,
{
    let Value::Array(items) = Value::deserialize(deserializer)? else {
        return Ok(Vec::new());
    };
    Ok(items.into_iter().filter_map(read).collect())
}

fn read<T: DeserializeOwned>(mut value: Value) -> Option<T> {
    if let Ok(read) = T::deserialize(&value) {
        return Some(read);
    }
    round_whole_numbers(&mut value);
    T::deserialize(&value)
        .inspect_err(|error| tracing::warn!(%error, "left out a part of a GpuWorkload"))
        .ok()
}

fn round_whole_numbers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(round_whole_numbers),
        Value::Object(fields) => fields.values_mut().for_each(round_whole_numbers),
        _ => {
            if let Some(number) = value.as_f64()
                && (number - number.round()).abs() <= ROUNDING_ERROR * number.abs()
            {
                *value = (number.round() as i64).into();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::api::gpu_workload::GpuWorkload;
    use crate::units::Mib;

    #[test]
    fn a_workload_opens_with_all_of_it_that_can_be_read() {
        let text = json!({
            "metadata": {"name": "w"},
            "spec": {"marginPercent": 0.07 * 100.0, "minMemory": "lots", "maxMemory": "40Gi"},
            "status": {"totalRuns": 3.0, "framework": "later", "history": [
                {"id": "a", "outcome": "Succeeded", "seconds": 6e1, "size": 1.5},
                {"id": "b", "outcome": "Later"},
            ]},
        });
        let workload: GpuWorkload = serde_json::from_str(&text.to_string()).unwrap();
        let (spec, status) = (workload.spec, workload.status.unwrap());
        assert_eq!(
            (spec.margin_percent, spec.min_memory, spec.max_memory),
            (Some(7), None, Some(Mib(40960)))
        );
        assert_eq!((status.total_runs, status.history.len()), (3, 1));
        let run = &status.history[0].run;
        assert_eq!((run.seconds, run.size), (Some(60), Some(1.5)));
    }
}
