//! Answering calls: streams that are fed by a task, and work that outlives its caller.

use mcp_proto::v1::{ExecInput, ExecStart, ForwardInput, ForwardStart, exec_input::Input, forward_input};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, Streaming};

/// A slow reader holds up its own producer and nobody else.
const QUEUE: usize = 4;

pub type Reply<T> = Result<Response<T>, Status>;
pub type Stream<T> = ReceiverStream<Result<T, Status>>;

pub struct Feed<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Feed<T> {
    pub async fn send(&self, item: T) -> Result<(), Status> {
        self.0.send(Ok(item)).await.map_err(|_| Status::cancelled("the reader left"))
    }
}

/// Runs `produce` until it ends or the reader leaves. Its error ends the stream.
pub fn stream<T, F>(produce: impl FnOnce(Feed<T>) -> F) -> Stream<T>
where
    T: Send + 'static,
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(QUEUE);
    let producing = produce(Feed(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            outcome = producing => if let Err(status) = outcome {
                let _ = sender.send(Err(status)).await;
            },
            () = sender.closed() => {}
        }
    });
    ReceiverStream::new(receiver)
}

/// Runs `work` to its end even if the caller hangs up.
pub async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Result<T, Status> {
    tokio::spawn(work).await.map_err(|error| Status::internal(error.to_string()))?
}

/// For a failure that is not the caller's.
pub fn internal(error: anyhow::Error) -> Status {
    Status::internal(format!("{error:#}"))
}

pub async fn forward_start(inputs: &mut Streaming<ForwardInput>) -> Result<ForwardStart, Status> {
    match inputs.message().await?.and_then(|first| first.input) {
        Some(forward_input::Input::Start(start)) => Ok(start),
        _ => Err(Status::invalid_argument("the first message must be `start`")),
    }
}

/// The message that every exec stream begins with.
pub async fn exec_start(inputs: &mut Streaming<ExecInput>) -> Result<ExecStart, Status> {
    match inputs.message().await?.and_then(|first| first.input) {
        Some(Input::Start(start)) => Ok(start),
        _ => Err(Status::invalid_argument("the first message must be `start`")),
    }
}
