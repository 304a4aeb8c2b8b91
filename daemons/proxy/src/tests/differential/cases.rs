//! Requests and responses, as clients and applications write them.

use crate::tests::rig::NAME;

pub const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

pub struct Case {
    /// The manual has a row that begins with this, if the two proxies differ.
    pub topic: &'static str,
    pub request: String,
    pub response: String,
}

fn request(line: &str, headers: &str, body: &str) -> String {
    format!("{line}\r\nHost: {NAME}\r\nConnection: close\r\n{headers}\r\n{body}")
}

fn get(headers: &str) -> String {
    request("GET / HTTP/1.1", headers, "")
}

fn post(headers: &str, body: &str) -> String {
    request("POST / HTTP/1.1", headers, body)
}

fn fields(count: usize, name: &str) -> String {
    (0..count).map(|number| format!("{name}: a{number}=b\r\n")).collect()
}

pub fn requests() -> Vec<Case> {
    let line = |text: &str| request(&format!("{text} HTTP/1.1"), "", "");
    let chunked = "Transfer-Encoding: chunked\r\n";
    let methods =
        ["GET", "HEAD", "DELETE", "OPTIONS", "PROPFIND", "MKCALENDAR", "PURGE", "M-SEARCH", "QUERY"];
    let targets = [
        "/a//b/../c/./d",
        "/a%2Fb%2fc%20d+e",
        "/caf%C3%A9",
        "/caf\u{e9}?q=\u{e9}",
        "/a;jsessionid=1?b[0]=c|d&e={f}&g=^",
        "/wiki/Talk:(a),b'c*@$!~",
        "/a[1]/{b}/c|d/\"e\"/f^g",
        "/a\\b",
        "/?",
        "/?a=%zz&b=%&c=?/",
    ];
    let ordinary = methods.iter().map(|method| line(&format!("{method} /")));
    let ordinary = ordinary.chain(targets.iter().map(|target| line(&format!("GET {target}")))).chain([
        line(&format!("GET /{}", "a".repeat(7000))),
        format!("GET /old HTTP/1.0\r\nHost: {NAME}\r\n\r\n"),
        format!("GET / HTTP/1.1\nHost: {NAME}\nConnection: close\n\n"),
        format!("\r\n{}", get("")),
        format!("GET / HTTP/1.1\r\nHost: {}\r\nConnection: close\r\n\r\n", NAME.to_uppercase()),
        "GET / HTTP/1.1\r\nConnection: close\r\n\r\n".into(),
        line(&format!("GET https://{NAME}/absolute?a")),
        line("GET /a b"),
        get(&format!("Host: {NAME}\r\n")),
        get("Accept: a\r\nAccept: b\r\nX-Empty:\r\nX-Padded:   a  b  \r\n"),
        get("Cookie: a=1; b=2\r\nAuthorization: Bearer abc\r\nOrigin: null\r\n"),
        get("Range: bytes=0-1,5-\r\nIf-None-Match: W/\"a\"\r\nAccept-Encoding: gzip, br\r\n"),
        get("X-Name: Zo\u{eb}\r\n"),
        get("X-Forwarded-For: 192.0.2.1\r\nX-Real-IP: 192.0.2.1\r\nX-Forwarded-Proto: http\r\n"),
        get("Keep-Alive: timeout=5\r\nTE: gzip\r\n"),
        get("X-Spaced : a\r\n"),
        get("X-Folded: a\r\n b\r\n"),
        get(&fields(150, "X-Many")),
        get(&format!("Cookie: {}\r\n", "a".repeat(7000))),
        request("GET / HTTP/1.1", "Content-Length: 4\r\n", "body"),
        request("DELETE / HTTP/1.1", chunked, "4\r\nbody\r\n0\r\n\r\n"),
        post("", ""),
        post("Content-Length: 0\r\n", ""),
        post("Content-Length: 4\r\nExpect: 100-continue\r\n", "body"),
        post("Content-Length: 300000\r\n", &"b".repeat(300_000)),
        post(chunked, "2;name=value\r\nbo\r\n02\r\ndy\r\n0\r\n\r\n"),
        post(chunked, "0\r\n\r\n"),
        post("Content-Length: 4\r\nContent-Length: 5\r\n", "body!"),
        post("Content-Length: -4\r\n", "body"),
        post("Content-Length: +4\r\n", "body"),
    ]);
    let odd = [
        ("The case of header names", get("SOAPAction: a\r\n")),
        ("Header names with `_` or `.`", get("X_Under: a\r\nX.Dot: b\r\n")),
        ("Headers that speak for a proxy", get("Forwarded: for=192.0.2.1\r\nX-Forwarded-Prefix: /a\r\n")),
        ("Headers for one hop", get("Proxy-Authorization: a\r\nProxy-Connection: close\r\n")),
        ("Headers for one hop", get("Connection: X-Secret\r\nX-Secret: a\r\n")),
        ("Headers for one hop", get("TE: trailers\r\n")),
        ("Several `Cookie` headers", get("Cookie: a=1\r\nCookie: b=2\r\n")),
        ("A long head", get(&format!("Cookie: {}\r\n", "a".repeat(20_000)))),
        ("A long head", line(&format!("GET /{}", "a".repeat(20_000)))),
        ("Unusual methods", line("TRACE /")),
        ("Unusual methods", line("get /")),
        ("Unusual methods", line("CONNECT example.test:443")),
        ("Paths that don't decode", line("GET /100%")),
        ("Paths that don't decode", line("GET /a%00b")),
        ("Paths that don't decode", line("GET /../a")),
        ("`<`, `>` or `\"` in a target", line("GET /?q=<b>")),
        ("`<`, `>` or `\"` in a target", line("GET /?q=\"b\"")),
        ("`#` in a target", line("GET /a#b")),
        (
            "A request for another host",
            "GET / HTTP/1.1\r\nHost: other.test\r\nConnection: close\r\n\r\n".into(),
        ),
        (
            "A body with two framings",
            post(&format!("Content-Length: 1\r\n{chunked}"), "4\r\nbody\r\n0\r\n\r\n"),
        ),
        ("Other transfer codings", post("Transfer-Encoding: gzip, chunked\r\n", "4\r\nbody\r\n0\r\n\r\n")),
    ];
    let all = ordinary.map(|request| ("", request)).chain(odd);
    all.map(|(topic, request)| Case { topic, request, response: OK.into() }).collect()
}

pub fn responses() -> Vec<Case> {
    let with = |headers: &str| format!("HTTP/1.1 200 OK\r\n{headers}Content-Length: 2\r\n\r\nok");
    let statuses = [201, 206, 299, 301, 307, 400, 401, 404, 418, 421, 429, 500, 502, 503, 599, 999];
    let ordinary = statuses.iter().map(|status| OK.replace("200 OK", &format!("{status} Words"))).chain([
        "HTTP/1.1 204 No Content\r\n\r\n".into(),
        "HTTP/1.1 204 No Content\r\nContent-Length: 0\r\n\r\n".into(),
        "HTTP/1.1 304 Not Modified\r\nETag: \"a\"\r\nContent-Length: 10\r\n\r\n".into(),
        "HTTP/1.1 200\r\nContent-Length: 2\r\n\r\nok".into(),
        "HTTP/1.0 200 OK\r\n\r\nuntil it closes".into(),
        "HTTP/1.1 200 OK\nContent-Length: 2\n\nok".into(),
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;a=b\r\no\r\n1\r\nk\r\n0\r\n\r\n".into(),
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nX-Sum: 1\r\n\r\n".into(),
        format!("HTTP/1.1 200 OK\r\nContent-Length: 900000\r\n\r\n{}", "a".repeat(900_000)),
        with("Set-Cookie: a=1; Expires=Wed, 21 Oct 2099 07:28:00 GMT\r\nSet-Cookie: b=2\r\n"),
        with("Location: /next\r\nWWW-Authenticate: Basic realm=\"a\"\r\nWWW-Authenticate: Bearer\r\n"),
        with("Content-Encoding: gzip\r\nVary: Accept-Encoding\r\nContent-Type: text/html\r\n"),
        with("Content-Disposition: attachment; filename=\"Zo\u{eb}\"\r\nX-Empty:\r\nX_Under: a\r\n"),
        with("Connection: keep-alive\r\nKeep-Alive: timeout=5\r\n"),
        with(&fields(150, "Set-Cookie")),
        with("X-Spaced : a\r\n"),
        with("X-Folded: a\r\n b\r\n"),
        format!("{OK}and more than it said"),
        String::new(),
    ]);
    let odd = [
        ("A long head", with(&format!("Content-Security-Policy: {}\r\n", "a".repeat(20_000)))),
        ("Interim responses", format!("HTTP/1.1 103 Early Hints\r\nLink: </a.css>; rel=preload\r\n\r\n{OK}")),
        ("Interim responses", format!("HTTP/1.1 100 Continue\r\n\r\n{OK}")),
        ("An answer that is not HTTP", "SSH-2.0-OpenSSH\r\n".into()),
        ("`X-Accel-*`", with("X-Accel-Buffering: no\r\n")),
        ("A body with two framings", with("Content-Length: 2\r\n")),
        ("A body with two framings", with("Content-Length: 3\r\n")),
    ];
    let all = ordinary.map(|response| ("", response)).chain(odd);
    all.map(|(topic, response)| Case { topic, request: get(""), response }).collect()
}
