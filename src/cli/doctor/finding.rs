//! The result of one check.

use std::fmt;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::text::one_line;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Problem,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    pub check: &'static str,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    /// What the remedy says to apply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifest: Option<Value>,
    /// For a bug report. The text output leaves them out.
    #[serde(flatten)]
    pub details: Map<String, Value>,
}

impl Finding {
    pub fn ok(check: &'static str, message: impl Into<String>) -> Self {
        Self {
            level: Level::Ok,
            check,
            message: message.into(),
            remedy: None,
            manifest: None,
            details: Map::new(),
        }
    }

    pub fn with(mut self, key: &str, details: Value) -> Self {
        self.details.insert(key.into(), details);
        self
    }

    pub fn warning(
        check: &'static str,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            level: Level::Warning,
            remedy: Some(remedy.into()),
            ..Self::ok(check, message)
        }
    }

    pub fn problem(
        check: &'static str,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            level: Level::Problem,
            ..Self::warning(check, message, remedy)
        }
    }
}

/// What was found, or else that all is well.
pub fn or_ok(
    found: impl IntoIterator<Item = Finding>,
    check: &'static str,
    message: impl Into<String>,
) -> Vec<Finding> {
    let found: Vec<_> = found.into_iter().collect();
    if found.is_empty() {
        vec![Finding::ok(check, message)]
    } else {
        found
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Warning => "WARNING",
            Level::Problem => "PROBLEM",
        };
        writeln!(
            f,
            "{level:8} {:11} {}",
            self.check,
            one_line(&self.message, 600)
        )?;
        if let Some(remedy) = &self.remedy {
            writeln!(f, "{:20} -> {}", "", one_line(remedy, 600))?;
        }
        if let Some(manifest) = &self.manifest {
            // Not indented, so that it can be pasted into a shell.
            let yaml = serde_saphyr::to_string(manifest).unwrap_or_else(|_| manifest.to_string());
            writeln!(
                f,
                "\nkubectl apply -f - <<'END'\n{}\nEND\n",
                yaml.trim_end()
            )?;
        }
        Ok(())
    }
}
