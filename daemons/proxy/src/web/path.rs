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

fn decoded(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().into_owned()
}

fn without_parameters(path: &str) -> String {
    Vec::from_iter(path.split('/').filter_map(|segment| segment.split(';').next())).join("/")
}

/// As the most lenient of servers would have it: decoded twice, without case, with `\` for `/`, and with each
/// segment cut at its parameters, which they do before or after decoding. `None`: it then has dot segments,
/// which servers treat in different ways.
fn loose_readings(path: &str) -> [Option<String>; 3] {
    let once = decoded(path);
    [decoded(&once), decoded(&without_parameters(&once)), decoded(&decoded(&without_parameters(path)))].map(
        |path| {
            let segments = path
                .split(['/', '\\'])
                .filter_map(|it| it.split([';', '?', '#', '\0']).next())
                .map(str::trim);
            let named = segments.filter(|it| !it.is_empty());
            named
                .map(|it| (it != "." && it != "..").then(|| format!("/{}", it.to_ascii_lowercase())))
                .collect()
        },
    )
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
    let agrees = |reading: &Option<String>| {
        let is_it = |route: &&Arc<Route>| {
            reading.as_ref().is_some_and(|it| is_under(it, &route.path().to_ascii_lowercase()))
        };
        host.routes.iter().find(is_it).is_some_and(|route| Arc::ptr_eq(route, chosen))
    };
    // A stray `%` could join what is decoded after it into a new escape.
    if !loose_readings(&path).iter().all(agrees) || normalise(&path) != path {
        return Err(Cause::BadRequest
            .because(format_args!("a path of {} could be read as another route's", host.name)));
    }
    if path != request.uri().path() {
        set(request, &path)?;
    }
    Ok(chosen.clone())
}
