//! Follows a shell script's own variables, and defaults such as `${NAME:-1}`.
//!
//! A variable that neither the spec nor the script sets is taken to be unset, though the image may set it.

use std::collections::BTreeMap;

use super::argv::assignment;
use super::variables::{Budget, is_in_a_name};
use super::{SpecEnv, SpecValue};

const DECLARATIONS: [&str; 7] = [
    "export", "declare", "readonly", "local", "then", "else", "do",
];
const MOST_NESTED_DEFAULTS: usize = 4;

pub struct ScriptVariables<'a> {
    env: &'a SpecEnv,
    own: SpecEnv,
    /// What the script gives each variable, unless that already has a value.
    pub defaults: BTreeMap<String, String>,
    budget: Budget,
}

/// `$NAME`, `${NAME}` or `${NAME:-word}`.
struct Reference<'a> {
    name: &'a str,
    /// With a colon before the operator, an empty value counts as none.
    has_colon: bool,
    operator: Option<char>,
    word: &'a str,
    length: usize,
}

impl<'a> Reference<'a> {
    fn at_start_of(text: &'a str) -> Option<Self> {
        let after = text.strip_prefix('$')?;
        let name_length = |text: &str| text.find(|c| !is_in_a_name(c)).unwrap_or(text.len());
        let (inside, length) = match after.strip_prefix('{') {
            Some(braced) => {
                let end = closing_brace(braced)?;
                (&braced[..end], end + "${}".len())
            }
            None => (&after[..name_length(after)], name_length(after) + 1),
        };
        let (name, rest) = inside.split_at(name_length(inside));
        let mut rest_without_colon = rest.strip_prefix(':').unwrap_or(rest).chars();
        let operator = rest_without_colon.next();
        let is_known = operator.is_none_or(|operator| "-=+?".contains(operator));
        (is_known && !name.is_empty()).then_some(Self {
            name,
            has_colon: rest.starts_with(':'),
            operator,
            word: rest_without_colon.as_str(),
            length,
        })
    }

    fn whole(text: &'a str) -> Option<Self> {
        Self::at_start_of(text).filter(|reference| reference.length == text.len())
    }

    fn gives_default(&self) -> bool {
        matches!(self.operator, Some('-' | '='))
    }
}

fn closing_brace(text: &str) -> Option<usize> {
    // Many unclosed braces would otherwise take quadratic time.
    const LONGEST_REFERENCE: usize = 512;
    let mut depth = 0;
    for (at, c) in text.char_indices().take(LONGEST_REFERENCE) {
        match c {
            '{' => depth += 1,
            '}' if depth == 0 => return Some(at),
            '}' => depth -= 1,
            _ => {}
        }
    }
    None
}

impl<'a> ScriptVariables<'a> {
    pub fn new(env: &'a SpecEnv) -> Self {
        Self {
            env,
            own: SpecEnv::new(),
            defaults: BTreeMap::new(),
            budget: Budget::default(),
        }
    }

    /// The words of the script's next command. `NAME=${NAME:-1}` is left out, as it fixes no value.
    pub fn expand(&mut self, words: &[String], parameters: &[String]) -> Vec<String> {
        let mut expanded = Vec::new();
        for word in words {
            if let Some(all) = self.budget.all_parameters(word, parameters) {
                expanded.extend_from_slice(all);
            } else if let Some((name, value)) = assignment(word)
                && let Some(reference) = Reference::whole(value)
                && reference.name == name
                && reference.operator != Some('+')
            {
                if reference.gives_default() {
                    self.note_default(&reference, parameters, 0);
                }
            } else if Reference::whole(word).is_some() {
                // One variable often holds several flags.
                let value = self.fill(word, parameters, 0);
                expanded.extend(value.split_whitespace().map(String::from));
            } else {
                expanded.push(self.fill(word, parameters, 0));
            }
        }
        self.note_assignments(&expanded);
        expanded
    }

    fn note_default(&mut self, reference: &Reference, parameters: &[String], depth: usize) {
        let default = self.fill(reference.word, parameters, depth + 1);
        let entry = self.defaults.entry(reference.name.into());
        entry.or_insert(default);
    }

    fn note_assignments(&mut self, words: &[String]) {
        let is_declaration = |word: &String| DECLARATIONS.contains(&word.as_str()) || word == "-x";
        let mut words = words.iter().filter(|word| !is_declaration(word));
        // In `NAME=value program`, only that program sees the value.
        let is_lasting = words.clone().all(|word| assignment(word).is_some());
        while let Some((name, value)) = words.next().and_then(|word| assignment(word)) {
            let is_computed = value.contains(['`', '$']);
            let mut value = SpecValue::from(value);
            if is_computed {
                value = SpecValue::Hidden;
            } else if !is_lasting {
                continue;
            }
            // Which of two values holds can depend on a condition.
            let earlier = self.own.get(name).or(self.env.get(name));
            if earlier.is_some_and(|earlier| *earlier != value) {
                value = SpecValue::Hidden;
            }
            self.own.insert(name.into(), value);
        }
    }

    fn fill(&mut self, text: &str, parameters: &[String], depth: usize) -> String {
        let mut filled = String::new();
        let mut rest = text;
        while let Some(at) = rest.find('$') {
            filled += &rest[..at];
            rest = &rest[at..];
            let reference = Reference::at_start_of(rest);
            let length = reference.as_ref().map_or(1, |reference| reference.length);
            let value = reference.and_then(|reference| self.value(&reference, parameters, depth));
            filled += value.as_deref().unwrap_or(&rest[..length]);
            rest = &rest[length..];
        }
        filled + rest
    }

    /// Absent where it cannot be told.
    fn value(
        &mut self,
        reference: &Reference,
        parameters: &[String],
        depth: usize,
    ) -> Option<String> {
        if depth > MOST_NESTED_DEFAULTS {
            return None;
        }
        let Reference { name, word, .. } = *reference;
        if reference.operator == Some('=') {
            self.note_default(reference, parameters, depth);
        }
        let mut value = match (
            name.parse::<usize>(),
            self.own.get(name).or(self.env.get(name)),
        ) {
            (Ok(position), _) => parameters.get(position.checked_sub(1)?).map(String::as_str),
            (_, Some(value)) => Some(value.known()?),
            (_, None) => None,
        };
        if value.is_none_or(str::is_empty) {
            value = self.defaults.get(name).map(String::as_str).or(value);
        }
        let value = value.filter(|value| !(reference.has_colon && value.is_empty()));
        match (reference.operator, value) {
            (Some('+'), None) => Some(String::new()),
            (Some('+'), Some(_)) | (Some('-' | '='), None) => {
                Some(self.fill(word, parameters, depth + 1))
            }
            (_, Some(value)) => self.budget.spend(value.len()).then(|| value.to_owned()),
            (_, None) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::frameworks::{Program, SpecValue};

    fn program(script: &str) -> Program {
        let mut program = Program::of(script, &[("SET", "7"), ("EMPTY", "")]);
        program.env.insert("SECRET".into(), SpecValue::Hidden);
        Program::new(program.image, program.argv, program.env)
    }

    #[test]
    fn references_come_to_what_a_shell_makes_of_them() {
        for (script, expected) in [
            ("fit --n=${UNSET:-2}", "2"),
            ("fit --n \"${UNSET-2}\"", "2"),
            ("fit --n=${SET:-2}", "7"),
            ("fit --n=${EMPTY:-2}", "2"),
            ("fit --n=x${EMPTY-2}", "x"),
            ("fit --n=${UNSET:-${OTHER:-$SET}}", "7"),
            ("fit --n=${SET:+3}${UNSET:+4}", "3"),
            ("fit --n=${SET:?}", "7"),
            (": ${N:=5}; fit --n=$N", "5"),
            ("export N=${N:-5}\nfit --n=${N:-6}", "5"),
            ("N=3; fit --n=${N:-6}", "3"),
            ("N=3 prepare; fit --n=${N:-6}", "6"),
            ("fit --n=${1:-6}", "6"),
        ] {
            assert_eq!(program(script).flag("--n").unwrap(), expected, "{script}");
        }
    }

    #[test]
    fn what_cannot_be_told_stays_as_it_is_written() {
        for script in [
            "fit --n=${SECRET:-1}",
            "fit --n=$UNSET",
            "fit --n=${SET%7}",
            "N=$(wc -l hosts); fit --n=${N:-1}",
            "if big; then N=4; else N=1; fi; fit --n=$N",
        ] {
            let value = program(script).flag("--n").unwrap();
            assert!(value.starts_with('$'), "{script}: {value}");
        }
    }

    #[test]
    fn a_variables_own_default_holds_only_if_the_pod_gives_it_no_value() {
        for (script, name, expected) in [
            ("export A=${A:-4}; fit", "A", Some("4")),
            ("A=\"${A:-4}\" fit", "A", Some("4")),
            (": \"${A:=4}\"; export A; fit", "A", Some("4")),
            ("/entry.sh 'A=${A:-4} fit'", "A", Some("4")),
            ("export SET=${SET:-4}; fit", "SET", Some("7")),
            ("export SET=$SET; fit", "SET", Some("7")),
            ("export EMPTY=${EMPTY:-4}; fit", "EMPTY", Some("4")),
            ("export SECRET=${SECRET:-4}; fit", "SECRET", None),
            ("# export A=${A:-4}\nfit", "A", None),
        ] {
            let program = program(&format!("cd /w\n{script}"));
            let found = (program.value(name), program.assigned(name));
            assert_eq!(found, (expected, None), "{script}");
        }
        let fixed = program("export A=${B:-4}; fit");
        assert_eq!(fixed.assigned("A"), Some("4"));
    }
}
