//! Reads the columns of mmCIF text.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

pub struct Block<'a> {
    pub name: &'a str,
    /// By tag. A tag outside a loop has one value.
    pub columns: HashMap<&'a str, Vec<&'a str>>,
}

#[derive(Clone, Copy)]
enum Word<'a> {
    Block(&'a str),
    Loop,
    Tag(&'a str),
    Value(&'a str),
}

fn words(text: &str) -> Result<Vec<Word<'_>>> {
    let mut words = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let before = &text[..text.len() - rest.len()];
        let unclosed = || {
            format!(
                "the {first} on line {} is never closed",
                before.matches('\n').count() + 1
            )
        };
        let after = match first {
            '#' => rest.split_once('\n').map_or("", |(_, after)| after),
            ';' if before.is_empty() || before.ends_with('\n') => {
                let (value, after) = rest[1..].split_once("\n;").with_context(unclosed)?;
                words.push(Word::Value(value));
                after
            }
            // A quote closes only before white space, so that 'O5'' is one value.
            '\'' | '"' => {
                let closes = |(at, _): &(usize, &str)| {
                    *at > 0
                        && rest[at + 1..]
                            .chars()
                            .next()
                            .is_none_or(char::is_whitespace)
                };
                let (end, _) = rest
                    .match_indices(first)
                    .find(closes)
                    .with_context(unclosed)?;
                words.push(Word::Value(&rest[1..end]));
                &rest[end + 1..]
            }
            _ => {
                let (word, after) =
                    rest.split_at(rest.find(char::is_whitespace).unwrap_or(rest.len()));
                words.push(match word.strip_prefix("data_") {
                    Some(name) => Word::Block(name),
                    None if word.eq_ignore_ascii_case("loop_") => Word::Loop,
                    None if first == '_' => Word::Tag(word),
                    None => Word::Value(word),
                });
                after
            }
        };
        rest = after.trim_start();
    }
    Ok(words)
}

pub fn blocks(text: &str) -> Result<Vec<Block<'_>>> {
    let mut blocks = Vec::new();
    let mut words = words(text)?.into_iter().peekable();
    while let Some(word) = words.next() {
        let mut tags = Vec::new();
        match word {
            Word::Block(name) => {
                blocks.push(Block {
                    name,
                    columns: HashMap::new(),
                });
                continue;
            }
            Word::Tag(tag) => tags.push(tag),
            Word::Loop => {
                while let Some(Word::Tag(tag)) = words.next_if(|word| matches!(word, Word::Tag(_)))
                {
                    tags.push(tag);
                }
            }
            Word::Value(_) => bail!("it is not mmCIF: a value has no tag before it"),
        }
        let mut values = Vec::new();
        while let Some(Word::Value(value)) = words.next_if(|word| matches!(word, Word::Value(_))) {
            values.push(value);
        }
        let first_tag = tags.first().context("a loop_ has no tags")?;
        ensure!(
            values.len() % tags.len() == 0,
            "the loop_ with {first_tag} ends in the middle of a row"
        );
        let block = blocks
            .last_mut()
            .context("it does not start with a data_ block")?;
        for (index, tag) in tags.iter().enumerate() {
            block.columns.insert(
                *tag,
                values
                    .iter()
                    .skip(index)
                    .step_by(tags.len())
                    .copied()
                    .collect(),
            );
        }
    }
    Ok(blocks)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn quotes_comments_and_text_fields_hide_what_is_in_them() {
        let text = "data_A # data_no\r\n_name\r\n;loop_\r\n_x\r\n;\r\nloop_\n_a _b\n'O5'' \"data_ 1\"\nC# ;\ndata_B\n_a 1";
        let [a, b] = &blocks(text).unwrap()[..] else {
            panic!()
        };
        assert_eq!(
            (a.name, &a.columns["_a"], &a.columns["_b"]),
            ("A", &vec!["O5'", "C#"], &vec!["data_ 1", ";"])
        );
        assert_eq!(
            (a.columns.len(), b.name, &b.columns["_a"]),
            (3, "B", &vec!["1"])
        );
    }

    proptest! {
        #[test]
        fn no_text_makes_it_panic(text in "(data_|loop_|_a|['\";# \né]|x){0,30}") {
            let _ = blocks(&text);
        }
    }
}
