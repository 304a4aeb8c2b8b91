//! What is on record of a service: its definition and its history.

use mcp_proto::{
    names::ServiceName,
    spec::ServiceSpec,
    v1::{GetDefinitionRequest, HistoryRequest, ListDefinitionsRequest, Revision, StoredDefinition},
};

use crate::{Client, Error, Result, model::survey::Survey};

impl Client {
    /// Undeployed services too. It needs the master.
    pub async fn stored_definitions(&self) -> Result<Vec<StoredDefinition>> {
        let listed = self.call(async |mut master| master.list_definitions(ListDefinitionsRequest {}).await);
        Ok(listed.await?.definitions)
    }

    /// With its revision's number. `None` asks for the last, which is the only one that an agent has.
    pub async fn stored_definition(
        &self,
        service: &ServiceName,
        revision: Option<u64>,
    ) -> Result<(ServiceSpec, u64)> {
        let request =
            GetDefinitionRequest { service: service.to_string(), revision: revision.unwrap_or_default() };
        let found = self.backend().definition(request).await?;
        let spec = ServiceSpec::try_from(found.spec.unwrap_or_default())
            .map_err(|invalid| Error::Local(format!("cannot read the stored definition: {invalid}")))?;
        Ok((spec, found.revision))
    }

    pub async fn survey(&self) -> Result<Survey> {
        let (fleet, records) = (self.fleet().await?, self.backend().stored_definitions().await?);
        let records = records.into_iter().filter_map(|it| Some((it.service.parse().ok()?, it))).collect();
        Ok(Survey {
            fleet,
            records,
            folder: self.folder().read(&self.config().file),
            has_master: self.has_master(),
        })
    }

    /// Newest first.
    pub async fn history(&self, service: &ServiceName) -> Result<Vec<Revision>> {
        let request = HistoryRequest { service: service.to_string() };
        Ok(self.call(async move |mut master| master.get_history(request).await).await?.revisions)
    }
}
