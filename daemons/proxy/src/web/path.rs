//! Choosing a route by path, so that no backend can read the path as one that is another route's.

use std::sync::Arc;

use http::{Request, Uri};
use percent_encoding::percent_decode_str;

use crate::{
    failure::{Cause, Failure},
    host::VirtualHost,
    route::Route,
};

/// With dot segments resolved, slashes single, and the escapes undone that change no meaning.
fn normalise(path: &str) -> String {
    let mut pieces = path.split('%');
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let byte = piece.get(..2).and_then(|hex| percent_decode_str(&format!("%{hex}")).next());
        match byte.filter(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(byte)) {
            Some(byte) => plain.extend([char::from(byte)].into_iter().chain(piece[2..].chars())),
            None => plain.extend(["%", piece]),
        }
    }
    let mut kept = Vec::new();
    for segment in plain.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    kept.extend(plain.rsplit('/').next().filter(|last| ["", ".", ".."].contains(last)).map(|_| ""));
    format!("/{}", kept.join("/"))
}

/// As the most lenient of servers would have it: decoded twice, without case, with `\` for `/`, and with each
/// segment cut at its parameters. `None`: it then has dot segments, which servers treat in different ways.
fn loosest(path: &str) -> Option<String> {
    let once = percent_decode_str(path).decode_utf8_lossy();
    let twice = percent_decode_str(&once).decode_utf8_lossy().to_ascii_lowercase();
    let segments =
        twice.split(['/', '\\']).map(|it| it.split([';', '?', '#', '\0']).next().unwrap_or_default().trim());
    segments
        .filter(|it| !it.is_empty())
        .map(|it| (it != "." && it != "..").then(|| format!("/{it}")))
        .collect()
}

fn is_under(path: &str, prefix: &str) -> bool {
    path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub fn set<B>(request: &mut Request<B>, path: &str) -> Result<(), Failure> {
    let target = request.uri().query().map_or_else(|| path.to_owned(), |query| format!("{path}?{query}"));
    let mut parts = request.uri().clone().into_parts();
    parts.path_and_query = Some(target.try_into().map_err(|error| Cause::BadRequest.because(error))?);
    *request.uri_mut() = Uri::from_parts(parts).map_err(|error| Cause::BadRequest.because(error))?;
    Ok(())
}

/// Where the host has paths, the request is left with the path that was judged.
pub fn choose<B>(host: &VirtualHost, request: &mut Request<B>) -> Result<Arc<Route>, Failure> {
    let unknown = || Cause::UnknownPath.because(format_args!("no route of {} has the path", host.name));
    if !host.has_paths() {
        return host.routes.first().cloned().ok_or_else(unknown);
    }
    let path = normalise(request.uri().path());
    let chosen = host.routes.iter().find(|route| is_under(&path, route.path())).ok_or_else(unknown)?;
    let loosely = loosest(&path)
        .and_then(|it| host.routes.iter().find(|route| is_under(&it, &route.path().to_ascii_lowercase())));
    // A stray `%` could join what is decoded after it into a new escape.
    if !loosely.is_some_and(|route| Arc::ptr_eq(route, chosen)) || normalise(&path) != path {
        return Err(Cause::BadRequest
            .because(format_args!("a path of {} could be read as another route's", host.name)));
    }
    if path != request.uri().path() {
        set(request, &path)?;
    }
    Ok(chosen.clone())
}
