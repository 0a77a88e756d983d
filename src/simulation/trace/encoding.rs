//! Excel saves plain CSV in the machine's code page, and does not say which. Windows-1252 is read.

use anyhow::{Result, ensure};
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};

use crate::text::one_line;

/// Other code pages turn into these all the time, and a Western name hardly has one.
const UNLIKELY: &str = "ƒ‚†‡ˆ‰‹›˜¤¦¨¬¯¸";
/// As in Icelandic `þýð`.
const MOST_ACCENTS_IN_A_ROW: usize = 3;

/// One character in UTF-8 shows that the file is in UTF-8, even if other bytes are damaged.
pub fn encoding_of(bytes: &[u8]) -> &'static Encoding {
    if let Some((marked, _)) = Encoding::for_bom(bytes) {
        return marked;
    }
    let has_utf8 = bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii());
    if has_utf8 || bytes.is_ascii() {
        UTF_8
    } else {
        WINDOWS_1252
    }
}

/// Only names are checked, since a garbled title or note does no harm.
pub fn check_name(name: &str, encoding: &'static Encoding) -> Result<()> {
    let shown = || one_line(name, 40);
    ensure!(
        !name.contains(char::REPLACEMENT_CHARACTER),
        "workload {:?} is damaged, or is not in {} like the rest: save the file as CSV in UTF-8",
        shown(),
        encoding.name()
    );
    ensure!(
        encoding != WINDOWS_1252 || is_western(name),
        "workload {:?} is in neither UTF-8 nor Windows-1252: save the file as CSV in UTF-8",
        shown()
    );
    Ok(())
}

/// A Western name is ASCII with some accents. Any other script comes out as accents and signs alone.
fn is_western(name: &str) -> bool {
    let is_accent = |c: &char| !c.is_ascii() && !"«»\u{a0}".contains(*c);
    let accents: Vec<_> = name.chars().filter(is_accent).collect();
    let signs = accents.iter().filter(|c| !c.is_alphabetic()).count();
    let plain = name.chars().filter(char::is_ascii_alphanumeric).count();
    let is_mostly_plain = accents.len() <= 1 || accents.len() <= 2 * plain && signs < plain;
    let mut runs = name.split(|c| !is_accent(&c));
    is_mostly_plain
        && !accents
            .iter()
            .any(|c| c.is_control() || UNLIKELY.contains(*c))
        && runs.all(|run| run.chars().count() <= MOST_ACCENTS_IN_A_ROW)
}

#[cfg(test)]
mod tests {
    use encoding_rs::{BIG5, EUC_KR, GBK, SHIFT_JIS, WINDOWS_1251, WINDOWS_1253};

    use super::*;

    fn is_accepted(name: &str, saved_in: &'static Encoding) -> bool {
        let bytes = saved_in.encode(name).0;
        let encoding = encoding_of(&bytes);
        let read = crate::text::decode_all(&bytes, encoding).unwrap();
        check_name(&read, encoding).is_ok()
    }

    #[test]
    fn western_names_are_accepted() {
        let names = "café|Größe|ação|naïve|blåbær|µ-net|a–b|l’essai|x²|œuvre|20°C|päätös|þýðing|\
            «\u{a0}modèle\u{a0}»|été|à|“big”|ÉTÉ|run…|±5|škola";
        for name in names.split('|') {
            assert!(is_accepted(name, WINDOWS_1252), "{name}");
        }
    }

    #[test]
    fn names_in_other_code_pages_are_refused() {
        for (encoding, names) in [
            (SHIFT_JIS, "学習 推論 訓練 テスト 実験 画像分類 bert学習"),
            (GBK, "训练 模型 推理 图像分类 bert测试"),
            (BIG5, "訓練 模型 測試"),
            (EUC_KR, "학습 모델 추론"),
            (WINDOWS_1251, "тест обучение сеть-2"),
            (WINDOWS_1253, "μοντέλο"),
        ] {
            for name in names.split(' ') {
                assert!(!is_accepted(name, encoding), "{name}");
            }
        }
    }
}
