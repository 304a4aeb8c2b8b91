//! A web service in a container whose versions answer as a test says, and its visitors.

use std::process::Command;

use crate::{Background, Fleet};

impl Fleet {
    /// A component `web` on `shop.example.test`, which passes its health check and answers `status` to a visitor.
    /// It runs `beside` once it serves. `keys` are the component's.
    pub fn shop(&self, version: &str, status: u16, beside: &str, keys: &str) -> String {
        let page = format!(
            r#"#!/bin/sh\necho {version} answers {status} >&2\nprintf "Status: {status} x\\r\\n\\r\\n{version}""#
        );
        let script = format!(
            "mkdir -p /www/cgi-bin; cd /www/cgi-bin; printf '{page}' > cart; chmod +x cart; httpd -f -p 80 -h /www & \
             echo {version} is up; {beside}"
        );
        self.component("web", &script)
            + keys
            + "\n[[components.routes]]\nport = 8443\ncontainer_port = 80\nmode = 'l7'\nhostname = 'shop.example.test'\npublic = true\n"
    }

    /// Ten requests a second through the edge, until it is dropped.
    pub fn shoppers(&self) -> Background {
        let edge = format!("::{}", self.summary["edge"].as_str().unwrap());
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "-m", "5", "--rate", "10/s", "--connect-to", &edge, "--cacert"]);
        Background::start(
            curl.arg(self.dir().join("ca.pem")).arg("https://shop.example.test/cgi-bin/cart?token=[1-9999]"),
        )
    }
}
