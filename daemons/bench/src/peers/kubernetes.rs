//! A real API server and etcd for k9s to look at. There is no kubelet: the benchmark reports the pods' status.

use std::{process::Command, thread};

use anyhow::Result;
use rcgen::KeyPair;
use serde_json::{Value, json};

use crate::{
    http1::{self, Certificate},
    process::Daemon,
    sampling::{joined, wait},
    sandbox,
    stand_ins::{IMAGE, Shape, service_name},
};

const PORT: u16 = 6443;
const STORE: &str = "http://127.0.0.1:2379";
const PODS: &str = "/api/v1/namespaces/default/pods";
/// It opens nothing outside the sandbox.
const TOKEN: &str = "benchmark";
const WRITERS: usize = 8;

pub struct Cluster {
    certificate: Certificate,
    _daemons: [Daemon; 2],
}

impl Cluster {
    /// With a running pod for each service of a fleet of this shape, under the same name.
    pub fn start(shape: Shape) -> Result<Self> {
        let (certificate, account_key) = (Certificate::make()?, KeyPair::generate()?);
        sandbox::write("accounts.key", account_key.serialize_pem())?;
        sandbox::write("accounts.pub", account_key.public_key_pem())?;
        sandbox::write("tokens.csv", format!("{TOKEN},admin,1,system:masters\n"))?;
        let store = Daemon::start(
            "etcd",
            Command::new("etcd").args(["--listen-client-urls", STORE, "--advertise-client-urls", STORE]),
        )?;
        let server = Daemon::start(
            "kube-apiserver",
            Command::new("kube-apiserver")
                .args(["--etcd-servers", STORE, "--secure-port", &PORT.to_string()])
                .args(["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"])
                .args(["--tls-cert-file", Certificate::CHAIN, "--tls-private-key-file", Certificate::KEY])
                .args(["--token-auth-file=tokens.csv", "--authorization-mode=RBAC"])
                .args([
                    "--service-account-signing-key-file=accounts.key",
                    "--service-account-key-file=accounts.pub",
                ])
                .args([
                    "--service-account-issuer=https://localhost",
                    "--service-cluster-ip-range=10.96.0.0/24",
                ])
                .args(["--disable-admission-plugins=ServiceAccount", "--endpoint-reconciler-type=none"]),
        )?;
        let cluster = Self { certificate, _daemons: [store, server] };
        for path in ["/readyz", "/api/v1/namespaces/default"] {
            wait("the API server", || cluster.call(&format!("GET {path}"), &Value::Null))?;
        }
        thread::scope(|scope| {
            let (cluster, share) = (&cluster, |first| (first..shape.services).step_by(WRITERS));
            let write =
                |first| scope.spawn(move || share(first).try_for_each(|pod| cluster.create(pod, shape)));
            Vec::from_iter((0..WRITERS).map(write)).into_iter().try_for_each(joined)
        })?;
        Ok(cluster)
    }

    fn call(&self, request: &str, body: &Value) -> Result<()> {
        let format = if request.starts_with("PATCH") { "merge-patch+json" } else { "json" };
        let headers = format!("Authorization: Bearer {TOKEN}\r\nContent-Type: application/{format}\r\n");
        http1::rest(http1::open(self.certificate.connect(PORT)?, request, &headers, body)?).map(drop)
    }

    fn create(&self, pod: usize, shape: Shape) -> Result<()> {
        let spec =
            json!({ "nodeName": shape.node_of(pod), "containers": [{ "name": "main", "image": IMAGE }] });
        self.call(
            &format!("POST {PODS}"),
            &json!({ "metadata": { "name": service_name(pod) }, "spec": spec }),
        )?;
        self.set_restarts(pod, 0)
    }

    pub fn set_restarts(&self, pod: usize, restarts: u32) -> Result<()> {
        let container = json!({
            "name": "main", "image": IMAGE, "imageID": "", "state": { "running": {} }, "ready": true,
            "restartCount": restarts,
        });
        let ready = json!({ "type": "Ready", "status": "True" });
        let status = json!({ "phase": "Running", "conditions": [ready], "containerStatuses": [container] });
        self.call(&format!("PATCH {PODS}/{}/status", service_name(pod)), &json!({ "status": status }))
    }

    /// On its list of pods, with no splash screen, and otherwise as it comes.
    pub fn k9s(&self) -> Result<Command> {
        let server = json!({ "server": format!("https://localhost:{PORT}"), "certificate-authority": Certificate::CHAIN });
        let access = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "bench",
            "contexts": [{ "name": "bench", "context": { "cluster": "bench", "user": "admin" } }],
            "clusters": [{ "name": "bench", "cluster": server }],
            "users": [{ "name": "admin", "user": { "token": TOKEN } }],
        });
        sandbox::write("k9s/config.yaml", "k9s:\n  skipLatestRevCheck: true\n")?;
        let mut command = Command::new("k9s");
        command.args(["--splashless", "--namespace=default", "--command=pods"]);
        command.env("KUBECONFIG", sandbox::write("kubeconfig", access.to_string())?);
        command.envs(["K9S_CONFIG_DIR", "K9S_LOGS_DIR"].map(|name| (name, sandbox::file("k9s"))));
        Ok(command)
    }
}
