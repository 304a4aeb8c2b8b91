//! The words that describe a node.

crate::keywords! {
    pub enum NodeRole as "node role" {
        Worker = "worker",
        /// Runs the master too, hosts `core` services, and counts as a worker.
        Master = "master",
        /// Terminates public TLS, and gets only the services that are pinned to it.
        Edge = "edge",
    }
}

crate::keywords! {
    pub enum NodeStatus as "node status" {
        /// Not tried yet since the master started.
        Unknown = "unknown",
        Healthy = "healthy",
        Unhealthy = "unhealthy",
    }
}

crate::keywords! {
    pub enum CertificateSource as "certificate source" {
        /// The fleet's own authority, which browsers don't trust.
        BuiltIn = "built-in",
        Acme = "acme",
        /// Put on the node by the operator, who also renews it.
        File = "file",
    }
}
