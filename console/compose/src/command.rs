//! `command` and `entrypoint`. Compose splits a string into words without a shell, and not quite as one would.

use anyhow::Result;

use crate::document::Key;

/// Empty if absent.
pub fn read(service: &Key, name: &str) -> Result<Vec<String>> {
    let Some(key) = service.get(name)? else { return Ok(Vec::new()) };
    let words = if key.is_list() { key.texts()? } else { split(&key)? };
    // An entrypoint drops the image's command by itself.
    if words.is_empty() && !(name == "command" && service.get("entrypoint")?.is_some()) {
        key.lose(format!("the image's {name} cannot be cleared, so put the whole command in `entrypoint`"));
    }
    Ok(words)
}

fn split(key: &Key) -> Result<Vec<String>> {
    let text = key.text()?;
    let unbalanced =
        || key.error("a quote, bracket or backslash is unbalanced; or write the command as a list");
    let (mut words, mut word) = (Vec::new(), None::<String>);
    // The character that ends the quotation that is open.
    let mut closer = None;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        let kept = match (closer, character) {
            (_, '\\') if closer != Some('\'') => Some(match characters.next().ok_or_else(unbalanced)? {
                'n' => '\n',
                't' => '\t',
                other => other,
            }),
            (Some(end), _) if end == character => closer.take().filter(|end| matches!(end, '`' | ')')),
            (Some(_), _) => Some(character),
            (None, ' ' | '\t' | '\r' | '\n') => {
                words.extend(word.take());
                continue;
            }
            (None, '"' | '\'' | '`') => Some(*closer.insert(character)).filter(|quote| *quote == '`'),
            (None, '(') if word.as_ref().is_some_and(|word| word.ends_with('$')) => {
                closer = Some(')');
                Some(character)
            }
            (None, '(' | ')') => return Err(unbalanced()),
            (None, ';' | '&' | '|' | '<' | '>') => {
                key.remark(
                    "compose runs no shell, and drops all from the first ; & | < or > on, as is done here; to run it \
                     all, write [\"sh\", \"-c\", \"...\"]"
                );
                // As in 2>file.
                word.take_if(|word| character == '>' && word.bytes().all(|byte| byte.is_ascii_digit()));
                break;
            }
            (None, _) => Some(character),
        };
        word.get_or_insert_default().extend(kept);
    }
    words.extend(word);
    if closer.is_some() { Err(unbalanced()) } else { Ok(words) }
}
