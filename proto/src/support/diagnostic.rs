//! A message about a place in a file.

use std::{fmt, ops::Range, path::Path};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnostic {
    pub message: String,
    /// Counted from 1.
    pub line: Option<usize>,
    /// `file:line:column`, and the line with the place marked.
    excerpt: String,
}

impl Diagnostic {
    pub fn unlocated(message: String) -> Self {
        Self { message, line: None, excerpt: String::new() }
    }

    pub fn new(file: &Path, text: &str, span: Option<Range<usize>>, message: &str) -> Self {
        let span = span.unwrap_or_default();
        let start = text.floor_char_boundary(span.start);
        let line_end = text[start..].find(['\r', '\n']).map_or(text.len(), |length| start + length);
        let marked = start..text.ceil_char_boundary(span.end).clamp(start, line_end);

        let path = file.display().to_string();
        let snippet = Snippet::source(text).path(&path).annotation(AnnotationKind::Primary.span(marked));
        Self {
            message: message.trim().to_owned(),
            line: Some(text[..start].matches('\n').count() + 1),
            excerpt: Renderer::plain().render(&[Group::with_level(Level::ERROR).element(snippet)]),
        }
    }

    /// The file is not TOML.
    pub fn syntax(file: &Path, text: &str, error: &toml::de::Error) -> Self {
        let start = text.floor_char_boundary(error.span().map_or(0, |span| span.start));
        let line_start = text[..start].rfind('\n').map_or(0, |newline| newline + 1);
        let line = text[line_start..].lines().next().unwrap_or_default();
        let hint = if line.contains(['“', '”', '‘', '’']) {
            "; use straight quotes in place of the curly ones"
        } else if line.contains('\u{a0}') {
            "; this line has a no-break space, so retype its spaces"
        } else {
            ""
        };
        Self::new(file, text, error.span(), &format!("{}{hint}", error.message().trim()))
    }

    /// For where there is room for one line.
    pub fn summary(&self) -> String {
        match self.line {
            Some(line) => format!("line {line}: {}", self.message),
            None => self.message.clone(),
        }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if self.excerpt.is_empty() { Ok(()) } else { write!(f, "\n{}", self.excerpt) }
    }
}

impl std::error::Error for Diagnostic {}
