//! The calls that a move is made of, made as the master makes them.

use std::fs;

use futures_util::stream;
use mcp_proto::{
    dial::Connection,
    internal::{
        ArchiveRequest, DataRequest, UnpackInput, UnpackStart, archive_piece::Piece, data_client::DataClient,
        unpack_input::Input,
    },
};
use mcp_testkit::{Fleet, run, until_eq};
use tonic::Status;

use super::{data_root, deploy_app, names_in, text};
use crate::IDLE;

type Data = DataClient<Connection>;

fn about(service: &str) -> DataRequest {
    DataRequest { service: service.into() }
}

/// With its checksum.
async fn archive(node: &mut Data) -> Result<(Vec<u8>, u32), Status> {
    let mut pieces = node
        .archive(ArchiveRequest { service: "app".into(), has_processes: true, ..ArchiveRequest::default() })
        .await?
        .into_inner();
    let mut whole = Vec::new();
    loop {
        match pieces.message().await?.unwrap().piece.unwrap() {
            Piece::Data(data) => whole.extend(data),
            Piece::End(end) => return Ok((whole, end.crc32)),
            _ => {}
        }
    }
}

async fn unpack(node: &mut Data, data: &[u8], sum: Option<u32>) -> Result<String, String> {
    let start = Input::Start(UnpackStart {
        service: "app".into(),
        keep_seconds: 60,
        has_processes: true,
        ..UnpackStart::default()
    });
    let inputs = [start, Input::Data(data.to_vec().into())].into_iter().chain(sum.map(Input::Crc32));
    let inputs = Vec::from_iter(inputs.map(|input| UnpackInput { input: Some(input) }));
    let staged = node.stage(stream::iter(inputs)).await.map_err(|status| status.message().to_owned())?;
    let swap = node.swap(staged.into_inner()).await.unwrap().into_inner();
    assert!(swap.swapped, "{swap:?}");
    Ok(swap.old_path)
}

#[tokio::test]
async fn a_folder_goes_whole_or_not_at_all_to_a_node_that_never_had_the_service() {
    let fleet = Fleet::of_processes();
    let mut provision = fleet.command("mcp-master");
    provision.arg("-c").arg(fleet.dir().join("master/mcp-master.toml")).arg("provision");
    run(provision.arg(fleet.dir().join("as")).args(["--name", "tester", "--role", "master"])).ok();
    let mut hub = DataClient::new(fleet.dial("hub", "as/token").await);
    let mut worker = DataClient::new(fleet.dial("worker", "as/token").await);
    let source = deploy_app(&fleet, IDLE, "[snapshot]\nexclude = ['file']");
    let (root, target) = (data_root(&fleet, "worker"), data_root(&fleet, "worker").join("app"));

    assert!(archive(&mut hub).await.unwrap_err().message().contains("is running"));
    fleet.mcp(&["stop", "app"]).ok();
    let (whole, sum) = archive(&mut hub).await.unwrap();
    assert_eq!(unpack(&mut worker, &whole, Some(sum)).await, Ok(String::new()));
    assert_eq!(text(&target, "file"), "first");

    fs::write(target.join("file"), "the worker's").unwrap();
    let mut escape = tar::Header::new_gnu();
    escape.as_old_mut().name[..13].copy_from_slice(b"../../../oops");
    escape.set_size(0);
    escape.set_cksum();
    let escape = zstd::encode_all(&[&escape.as_bytes()[..], &[0; 1024]].concat()[..], 1).unwrap();
    for (data, sum, cause) in [
        (&whole[..], None, "cut short"),
        (&whole[..whole.len() / 2], Some(sum), "cut short"),
        (&whole, Some(!sum), "checksum"),
        (&escape, Some(sum), "leads outside"),
    ] {
        let refusal = unpack(&mut worker, data, sum).await.unwrap_err();
        assert!(refusal.contains(cause), "wanted {cause:?}: {refusal}");
        until_eq(|| names_in(&root.join(".work")).len(), 0);
        assert_eq!(
            (names_in(&root), text(&target, "file")),
            (vec![".work".into(), "app".into()], "the worker's".into())
        );
    }
    let old = unpack(&mut worker, &whole, Some(sum)).await.unwrap();
    assert_eq!([text(old.as_ref(), "file"), text(&target, "file")], ["the worker's", "first"]);
    let survey = worker.survey(about("app")).await.unwrap().into_inner();
    assert!(survey.has_data && survey.free_bytes > 0, "{survey:?}");
    assert_eq!((survey.bytes, &survey.aside[0].path, survey.aside[0].bytes), (5, &old, 12));

    assert!(hub.set_aside(about("app")).await.unwrap_err().message().contains("undeploy it first"));
    assert!(hub.erase(about("app")).await.unwrap_err().message().contains("undeploy it first"));
    assert!(hub.erase(about("mcp-agent")).await.unwrap_err().message().contains("own state"));
    assert!(hub.erase(about("..")).await.is_err());
    fleet.mcp(&["undeploy", "app"]).ok();
    let aside = hub.set_aside(about("app")).await.unwrap().into_inner().path;
    assert_eq!((&*text(aside.as_ref(), "file"), source.exists()), ("first", false));
    worker.erase(about("app")).await.unwrap();
    assert!(!target.exists() && names_in(&root.join(".aside")).is_empty());
}
