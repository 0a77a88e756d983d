//! Fills in a command's references to variables, as far as the spec shows their values.

use super::{SpecEnv, SpecValue};

/// In bytes, so that many references to a long value cost little.
const MOST_FILLED_IN: usize = 1 << 20;

pub struct Budget(usize);

impl Default for Budget {
    fn default() -> Self {
        Self(MOST_FILLED_IN)
    }
}

impl Budget {
    /// Once a value has not fitted, none does.
    pub fn spend(&mut self, bytes: usize) -> bool {
        self.0 = self.0.saturating_sub(bytes);
        self.0 > 0
    }

    /// The parameters, if the word is `$@` and they fit.
    pub fn all_parameters<'a>(
        &mut self,
        word: &str,
        parameters: &'a [String],
    ) -> Option<&'a [String]> {
        let mut lengths = parameters.iter().map(|word| word.len() + 1);
        (is_all_parameters(word) && lengths.all(|length| self.spend(length))).then_some(parameters)
    }
}

pub struct Expander<'a> {
    env: &'a SpecEnv,
    budget: Budget,
}

impl<'a> Expander<'a> {
    pub fn new(env: &'a SpecEnv) -> Self {
        Self {
            env,
            budget: Budget::default(),
        }
    }

    /// As the kubelet does for each argument: `$(NAME)` is filled in, and `$$` is `$`.
    pub fn for_kubelet(&mut self, argument: &str) -> String {
        let parts: Vec<_> = argument
            .split("$$")
            .map(|part| self.fill(part, |text| bracketed(text, '(', ')')))
            .collect();
        parts.join("$")
    }

    /// As a shell does for the words of one command: `$NAME`, `${NAME}` and `$@` are filled in.
    pub fn for_shell(&mut self, words: &[String], parameters: &[String]) -> Vec<String> {
        let mut expanded = Vec::new();
        for word in words {
            if let Some(all) = self.budget.all_parameters(word, parameters) {
                expanded.extend_from_slice(all);
            } else if shell_reference(word).is_some_and(|(_, rest)| rest.is_empty()) {
                // One variable often holds several flags.
                let value = self.fill(word, shell_reference);
                expanded.extend(value.split_whitespace().map(String::from));
            } else {
                expanded.push(self.fill(word, shell_reference));
            }
        }
        expanded
    }

    /// Both kinds of reference at once. `${NAME:-default}` is filled in only if the spec sets it.
    pub fn for_either(&mut self, text: &str) -> String {
        self.fill(text, |text| {
            let (name, rest) = bracketed(text, '(', ')').or_else(|| shell_reference(text))?;
            Some((name.split(":-").next()?, rest))
        })
    }

    /// `reference` gives the name that a text starts by referring to, and what follows that.
    fn fill(&mut self, text: &str, reference: fn(&str) -> Option<(&str, &str)>) -> String {
        let mut filled = String::new();
        let mut start = 0;
        let ends = text.match_indices('$').map(|(at, _)| at);
        for end in ends.chain([text.len()]) {
            let part = &text[start..end];
            if let Some((name, rest)) = reference(part)
                && let Some(value) = self.env.get(name).and_then(SpecValue::known)
                && self.budget.spend(value.len())
            {
                filled.extend([value, rest]);
            } else {
                filled += part;
            }
            start = end;
        }
        filled
    }
}

pub fn is_all_parameters(word: &str) -> bool {
    ["$@", "${@}", "$*"].contains(&word)
}

fn bracketed(text: &str, open: char, close: char) -> Option<(&str, &str)> {
    text.strip_prefix('$')?
        .strip_prefix(open)?
        .split_once(close)
}

fn shell_reference(text: &str) -> Option<(&str, &str)> {
    if let Some(reference) = bracketed(text, '{', '}') {
        return Some(reference);
    }
    let text = text.strip_prefix('$')?;
    Some(text.split_at(text.find(|c| !is_in_a_name(c)).unwrap_or(text.len())))
}

pub fn is_in_a_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "$A/${A}x $(A) $AB $(B) $(A $ é$é";

    #[test]
    fn known_variables_are_filled_in() {
        let env = SpecEnv::from([("A".into(), "1".into())]);
        let mut expander = Expander::new(&env);
        assert_eq!(expander.for_either(TEXT), "1/1x 1 $AB $(B) $(A $ é$é");
        assert_eq!(expander.for_kubelet("$A $(A) $$(A) $$$(A)"), "$A 1 $(A) $1");
        assert_eq!(
            expander.for_shell(&[TEXT.into()], &[]),
            ["1/1x $(A) $AB $(B) $(A $ é$é"]
        );
    }

    #[test]
    fn a_long_value_is_filled_in_only_so_often() {
        let env = SpecEnv::from([("A".into(), SpecValue::Known("x".repeat(100_000)))]);
        let words = Expander::new(&env).for_shell(&vec!["$A".to_owned(); 1000], &[]);
        assert_eq!(words.iter().filter(|word| *word != "$A").count(), 10);
    }
}
