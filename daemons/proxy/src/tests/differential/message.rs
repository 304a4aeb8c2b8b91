//! An HTTP/1 message, less what each proxy may choose for itself.

use std::fmt;

const OWN_CHOICE: [&str; 5] = ["connection", "content-length", "date", "server", "transfer-encoding"];

#[derive(PartialEq)]
pub struct Message {
    /// The request line, or the status.
    pub start: String,
    fields: Vec<(String, String)>,
    body: Vec<u8>,
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = self.fields.iter().filter(|(name, _)| !name.contains("x-forwarded-") || name.len() > 17);
        let fields = format!("{:?}", Vec::from_iter(fields));
        write!(f, "{:.60} {fields:.300} and {} bytes", self.start, self.body.len())
    }
}

/// `None` until the last chunk has come.
fn dechunk(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let httparse::Status::Complete((start, size)) = httparse::parse_chunk_size(rest).ok()? else {
            return None;
        };
        if size == 0 {
            return rest.ends_with(b"\r\n\r\n").then_some(body);
        }
        body.extend(rest.get(start..start + size as usize)?);
        rest = rest.get(start + size as usize + 2..)?;
    }
}

impl Message {
    pub fn new<'a>(start: String, fields: impl Iterator<Item = (&'a str, &'a [u8])>, body: Vec<u8>) -> Self {
        // The one name whose case is compared.
        let folded = |name: &str| if name == "SOAPAction" { name.into() } else { name.to_lowercase() };
        let fields = fields.map(|(name, value)| (folded(name), String::from_utf8_lossy(value).into_owned()));
        let mut fields = Vec::from_iter(fields.filter(|(name, _)| !OWN_CHOICE.contains(&&**name)));
        fields.sort_by(|one, other| one.0.cmp(&other.0));
        Self { start, fields, body }
    }

    /// `None` until all of it has come.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let line = bytes.split_inclusive(|byte| *byte == b'\n').next()?;
        let (mut fields, rest) = ([httparse::EMPTY_HEADER; 400], &bytes[line.len()..]);
        let httparse::Status::Complete((length, fields)) = httparse::parse_headers(rest, &mut fields).ok()?
        else {
            return None;
        };
        let (line, rest) = (String::from_utf8_lossy(line), &rest[length..]);
        let status = line.strip_prefix("HTTP/1.").map(|rest| rest[2..5].to_owned());
        let field = |name: &str| fields.iter().find(|field| field.name.eq_ignore_ascii_case(name));
        let body = match (status.as_deref(), field("transfer-encoding"), field("content-length")) {
            (Some("100"), ..) if !rest.is_empty() => return Self::parse(rest),
            (Some(_), ..) if rest.is_empty() => Vec::new(),
            (_, Some(_), _) => dechunk(rest)?,
            (None, None, Some(length)) => {
                rest.get(..str::from_utf8(length.value).ok()?.parse().ok()?)?.into()
            }
            _ => rest.into(),
        };
        let fields = fields.iter().map(|field| (field.name, field.value));
        Some(Self::new(status.unwrap_or(line.trim().into()), fields, body))
    }

    /// Each proxy words its own refusals.
    pub fn without_own_page(self, backend_said: &str) -> Self {
        let is_own = self.start.as_str() >= "400" && backend_said.get(9..12) != Some(&self.start);
        if is_own { Self { start: self.start, fields: Vec::new(), body: Vec::new() } } else { self }
    }
}
