//! A bucket of any server that speaks S3.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http::{Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use mcp_chassis::web::{self, Url, WebClient};
use mcp_proto::text;
use rusty_s3::{Credentials, S3Action, UrlStyle, actions::ListObjectsV2};

/// For one file, over a slow line.
const PATIENCE: Duration = Duration::from_secs(600);
const SIGNED_FOR: Duration = Duration::from_secs(3600);
const LARGEST_FILE: usize = 256 << 20;

pub struct Bucket {
    bucket: rusty_s3::Bucket,
    /// Empty, or it ends in a slash.
    prefix: String,
    credentials: Credentials,
    client: WebClient,
}

impl Bucket {
    /// With no endpoint, it is Amazon's.
    pub fn new(
        name: &str,
        prefix: &str,
        endpoint: Option<&Url>,
        region: &str,
        ca_cert: Option<&Path>,
        credentials: Credentials,
    ) -> Result<Self> {
        let style =
            if endpoint.is_some() || name.contains('.') { UrlStyle::Path } else { UrlStyle::VirtualHost };
        let base = endpoint.map_or_else(|| format!("https://s3.{region}.amazonaws.com"), ToString::to_string);
        let bucket = rusty_s3::Bucket::new(base.parse()?, style, name.to_owned(), region.to_owned())?;
        let client = if base.starts_with("https") {
            web::client(ca_cert)
        } else {
            web::client_trusting(rustls::RootCertStore::empty())
        }?;
        Ok(Self { bucket, prefix: prefix.into(), credentials, client })
    }

    /// `None` if there is no such file. A signed URL is a credential, so no error has it.
    async fn call(&self, method: Method, url: &str, body: Bytes) -> Result<Option<Bytes>> {
        let request = Request::builder()
            .method(&method)
            .uri(url)
            .header(header::CONTENT_LENGTH, body.len())
            .body(Full::new(body))?;
        let exchange = async {
            let (head, body) = self
                .client
                .request(request)
                .await
                .map_err(|error| anyhow!(text::chain(&error)))?
                .into_parts();
            anyhow::Ok((
                head.status,
                Limited::new(body, LARGEST_FILE).collect().await.map_err(|error| anyhow!(error))?.to_bytes(),
            ))
        };
        let (status, body) =
            tokio::time::timeout(PATIENCE, exchange).await.context("it does not answer").flatten()?;
        if status.is_success() {
            return Ok(Some(body));
        }
        let said = String::from_utf8_lossy(&body);
        match said
            .split_once("<Code>")
            .and_then(|(_, rest)| rest.split_once('<'))
            .map_or("", |(code, _)| code)
        {
            "NoSuchKey" if status == StatusCode::NOT_FOUND && method != Method::PUT => Ok(None),
            code => bail!("it answered {status} {}", text::printable(code.get(..60).unwrap_or(code))),
        }
    }

    pub async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let url = self
            .bucket
            .get_object(Some(&self.credentials), &format!("{}{path}", self.prefix))
            .sign(SIGNED_FOR);
        self.call(Method::GET, url.as_str(), Bytes::new()).await
    }

    pub async fn put(&self, path: &str, contents: Bytes) -> Result<()> {
        let url = self
            .bucket
            .put_object(Some(&self.credentials), &format!("{}{path}", self.prefix))
            .sign(SIGNED_FOR);
        self.call(Method::PUT, url.as_str(), contents).await.map(drop)
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        let url = self
            .bucket
            .delete_object(Some(&self.credentials), &format!("{}{path}", self.prefix))
            .sign(SIGNED_FOR);
        self.call(Method::DELETE, url.as_str(), Bytes::new()).await.map(drop)
    }

    /// The paths of the files below `folder`, from there, with their sizes. For the top, the names of its folders.
    pub async fn list(&self, folder: Option<&str>) -> Result<Vec<(String, Option<u64>)>> {
        let prefix = format!("{}{}", self.prefix, folder.map_or(String::new(), |it| format!("{it}/")));
        let (mut action, mut paths) = (self.bucket.list_objects_v2(Some(&self.credentials)), Vec::new());
        // Servers differ in what they encode, and none of our names needs it.
        action.query_mut().remove("encoding-type");
        action.with_prefix(&prefix);
        if folder.is_none() {
            action.with_delimiter("/");
        }
        loop {
            let body = self
                .call(Method::GET, action.sign(SIGNED_FOR).as_str(), Bytes::new())
                .await?
                .context("it has no list")?;
            let page =
                ListObjectsV2::parse_response(str::from_utf8(&body)?).context("its list is not S3's")?;
            let keys = page
                .contents
                .iter()
                .map(|it| (&it.key, it.size))
                .chain(page.common_prefixes.iter().map(|it| (&it.prefix, None)));
            paths.extend(keys.filter_map(|(key, size)| {
                Some((key.strip_prefix(&prefix)?.trim_end_matches('/').to_owned(), size))
            }));
            match page.next_continuation_token.filter(|token| !token.is_empty()) {
                Some(token) => action.with_continuation_token(token),
                None => return Ok(paths),
            }
        }
    }
}
