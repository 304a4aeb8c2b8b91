//! Applying a route's rules to a request, the cheapest first.

use std::time::Instant;

use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri,
    header::{AUTHORIZATION, CONTENT_LENGTH, LOCATION, RETRY_AFTER, SET_COOKIE, WWW_AUTHENTICATE},
};
use mcp_proto::spec::VerifierUrl;

use super::{
    authority,
    exchange::{Exchange, Kind},
    headers::{self, Origin},
    hop, path, reply,
};
use crate::{
    backend::Upstream,
    config::Limits,
    download::Download,
    failure::{Cause, Failure},
    route::Route,
    rules::Rules,
    upload::Upload,
};

pub const FORWARDED_PREFIX: HeaderName = HeaderName::from_static("x-forwarded-prefix");

/// The headers by which Authelia, authentik, oauth2-proxy and their like say who the user is.
const IDENTITY: [&str; 6] = [
    "remote-",
    "x-auth-request-",
    "x-authentik-",
    "x-forwarded-user",
    "x-forwarded-email",
    "x-forwarded-groups",
];

#[expect(clippy::large_enum_variant, reason = "it is taken apart at once")]
pub enum Verdict {
    /// With the cookies that the verifier has set.
    Admitted(Vec<HeaderValue>),
    Answered(Response<Download>),
}

pub struct Admission<'a> {
    pub route: &'a Route,
    pub rules: &'a Rules,
    pub origin: &'a Origin,
    pub authority: &'a HeaderValue,
    pub limits: &'a Limits,
}

fn is_identity(name: &HeaderName) -> bool {
    IDENTITY.iter().any(|prefix| headers::begins(name.as_str(), prefix))
}

fn value(text: impl ToString) -> Result<HeaderValue, Failure> {
    text.to_string().try_into().map_err(|error| Cause::BadRequest.because(error))
}

fn target(request: &Request<Upload>) -> &str {
    request.uri().path_and_query().map(|it| it.as_str()).filter(|it| it.starts_with('/')).unwrap_or("/")
}

impl Admission<'_> {
    /// The request has its forwarded headers already. Its failures are left to the caller to record.
    pub async fn judge(&self, request: &mut Request<Upload>) -> Result<Verdict, Failure> {
        let (Self { rules, origin, .. }, method) = (self, request.method().clone());
        let answer =
            |status, name, value| Ok(Verdict::Answered(reply::ruled(status, (name, value), &method)));
        if let Some(host) = &rules.redirect_to {
            let location = host.https_url(authority::split(self.authority).1) + &target(request)[1..];
            return answer(StatusCode::PERMANENT_REDIRECT, LOCATION, value(location)?);
        }
        if !rules.allow.is_empty() && !rules.allow.iter().any(|network| network.contains(origin.ip)) {
            return Err(Cause::Denied.because(format_args!("{} is not in `allow`", origin.ip)));
        }
        if rules.is_in_maintenance {
            return Ok(Verdict::Answered(reply::maintenance(&method)));
        }
        if let Some(limiter) = &rules.limiter
            && let Err(wait) = limiter.admit(origin.ip, Instant::now())
        {
            self.route
                .record(Cause::Denied.because(format_args!("`rate_limit` is {}", limiter.rate)), origin.ip);
            return answer(StatusCode::TOO_MANY_REQUESTS, RETRY_AFTER, (wait.as_secs() + 1).into());
        }
        if let Some(passwords) = &rules.passwords
            && !passwords.admit(request.headers().get(AUTHORIZATION)).await
        {
            let challenge = format!(
                "Basic realm=\"{}{}\", charset=\"UTF-8\"",
                authority::split(self.authority).0,
                self.route.path()
            );
            return answer(StatusCode::UNAUTHORIZED, WWW_AUTHENTICATE, value(challenge)?);
        }
        if rules.verifier.is_some() || rules.drops_identity {
            for name in Vec::from_iter(request.headers().keys().filter(|name| is_identity(name)).cloned()) {
                request.headers_mut().remove(name);
            }
        }
        match &rules.verifier {
            Some((url, upstream)) => self.verify(request, url, upstream).await,
            None => Ok(Verdict::Admitted(Vec::new())),
        }
    }

    /// Gives the target that it had, if that is changed.
    pub fn strip_path(&self, request: &mut Request<Upload>) -> Result<Option<Uri>, Failure> {
        let Some(whole) = self.rules.strips_path.then(|| request.uri().clone()) else { return Ok(None) };
        path::set(
            request,
            whole.path().strip_prefix(self.route.path()).filter(|rest| !rest.is_empty()).unwrap_or("/"),
        )?;
        request.headers_mut().insert(FORWARDED_PREFIX, value(self.route.path())?);
        Ok(Some(whole))
    }

    /// Asks with the request's headers and no body. Any answer but a success is the client's.
    async fn verify(
        &self,
        request: &mut Request<Upload>,
        url: &VerifierUrl,
        upstream: &Upstream,
    ) -> Result<Verdict, Failure> {
        let (mut question, method) = (Request::new(Upload::default()), value(request.method())?);
        *question.uri_mut() = url.target.parse().map_err(|error| Cause::Misconfigured.because(error))?;
        *question.version_mut() = request.version();
        *question.headers_mut() = request.headers().clone();
        headers::strip(question.headers_mut(), |name| {
            name == CONTENT_LENGTH || headers::begins(name, "x-original-")
        });
        let whole = format!("https://{}{}", self.authority.to_str().unwrap_or_default(), target(request));
        question.headers_mut().extend(HeaderMap::from_iter([
            (HeaderName::from_static("x-forwarded-method"), method.clone()),
            (HeaderName::from_static("x-forwarded-uri"), value(target(request))?),
            (HeaderName::from_static("x-original-method"), method),
            (HeaderName::from_static("x-original-url"), value(whole)?),
        ]));

        let authority = &value(url.authority())?;
        let exchange =
            Exchange { upstream, limits: self.limits, authority, kind: Kind::Ordinary, reserved: None };
        let record = |failure: Failure| self.route.record(failure.at("`forward_auth`"), self.origin.ip);
        if upstream.backends.all.is_empty() {
            return Err(Cause::NoBackend.because(format_args!("`forward_auth`: no service is {}", url.host)));
        }
        let (mut answer, link) = match exchange.run(question, record).await {
            Ok(answered) => answered,
            Err(miss) => return Ok(Verdict::Answered(reply::failed(miss.why, request.method()))),
        };
        if !answer.status().is_success() {
            if answer.status().is_informational() {
                return Err(Cause::BackendHttp.because("`forward_auth` switched protocols"));
            }
            *answer.version_mut() = http::Version::HTTP_11;
            headers::strip(answer.headers_mut(), hop::speaks_for_a_worker);
            return Ok(Verdict::Answered(
                answer.map(|body| Download::relayed(body, link, self.route.tally.clone())),
            ));
        }
        link.release();
        for (name, value) in answer.headers().iter().filter(|(name, _)| is_identity(name)) {
            request.headers_mut().append(name, value.clone());
        }
        Ok(Verdict::Admitted(answer.headers().get_all(SET_COOKIE).iter().cloned().collect()))
    }
}
