//! One HTTP/1 request of the agent's own, for a health check or a diagnosis.

use std::{io, time::Duration};

use bytes::Bytes;
use http::{Method, Request, header, response::Parts};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

/// The head of the answer. `None`: it answered, with something other than HTTP/1.
pub async fn ask(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    method: Method,
    (host, path): (&str, &str),
    user_agent: &str,
) -> io::Result<Option<Parts>> {
    let path = path.replace('<', "%3C").replace('>', "%3E").replace('`', "%60").replace('"', "%22");
    let request = Request::builder().method(method).uri(path).header(header::HOST, host);
    let request = request.header(header::USER_AGENT, user_agent).header(header::CONNECTION, "close");
    let request = request.body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
    // As lenient as a browser: the question is whether it serves, not how well.
    let mut client = http1::Builder::new();
    client.title_case_headers(true).ignore_invalid_headers_in_responses(true).max_headers(1000);
    let (mut sender, connection) = client.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    let connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let (head, body) = match sender.send_request(request).await {
        Ok(response) => response.into_parts(),
        Err(error) if error.is_parse() => return Ok(None),
        Err(error) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, error)),
    };
    // A server that is hung up on in mid-answer logs an error.
    tokio::spawn(timeout(Duration::from_secs(1), async move {
        drop((Limited::new(body, 1 << 20).collect().await, connection));
    }));
    Ok(Some(head))
}

#[cfg(test)]
#[tokio::test]
async fn an_answer_is_its_final_status_or_is_not_http() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    for (answer, wanted) in [
        ("HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\n\r\n", Some(Some(200))),
        ("HTTP/1.0 503 Busy\nodd line\n\n", Some(Some(503))),
        ("SSH-2.0-OpenSSH\r\n", Some(None)),
        ("", None),
    ] {
        let (ours, mut theirs) = tokio::io::duplex(4096);
        tokio::spawn(
            async move { (theirs.read(&mut [0; 512]).await, theirs.write_all(answer.as_bytes()).await) },
        );
        let head = ask(ours, Method::GET, ("localhost", "/up"), "test").await;
        assert_eq!(head.ok().map(|head| head.map(|it| it.status.as_u16())), wanted, "{answer}");
    }
}
