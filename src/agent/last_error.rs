//! Lets a loop log a lasting failure once.

use std::fmt::Display;

#[derive(Default)]
pub struct LastError(Option<String>);

impl LastError {
    /// The error with its causes, unless the last result was the same error.
    pub fn if_new<T>(&mut self, result: &Result<T, impl Display>) -> Option<String> {
        let error = result.as_ref().err().map(|error| format!("{error:#}"));
        if error == self.0 {
            return None;
        }
        self.0.clone_from(&error);
        error
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_new_again_after_another_or_a_success() {
        let mut last = LastError::default();
        let results = [Err("a"), Err("a"), Err("b"), Ok(()), Err("b")];
        let logged: Vec<_> = results
            .iter()
            .filter_map(|result| last.if_new(result))
            .collect();
        assert_eq!(logged, ["a", "b", "b"]);
    }
}
