//! The Operator service's streams. Each reads the store a page at a time, so a slow reader costs no memory.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use async_stream::try_stream;
use futures_util::Stream;
use tokio::time::timeout;
use tonic::Status;

use super::store::{Store, Topic};
use crate::protocol::wire::task_update::Body;
use crate::protocol::wire::{
    Event, ListEventsRequest, ListNodesRequest, ListTasksRequest, Node, TaskRecord, TaskUpdate,
};

pub fn nodes(store: Store, request: ListNodesRequest) -> impl Stream<Item = Result<Node, Status>> {
    let ListNodesRequest { names, selector, with_gpus } = request;
    let selected = move |node: &Node| selector.iter().all(|(key, value)| node.labels.get(key) == Some(value));
    let trimmed = move |node: Node| Node { gpus: node.gpus.filter(|_| with_gpus), ..node };
    try_stream! {
        for name in names.iter().collect::<BTreeSet<_>>() {
            if let Some(node) = store.node_named(name).await?.filter(&selected) {
                yield trimmed(node);
            }
        }
        let mut after = names.is_empty().then(String::new);
        while let Some(name) = after {
            let page = store.nodes_after(&name).await?;
            after = page.last().map(|node| node.name.clone());
            for node in page.into_iter().filter(&selected) {
                yield trimmed(node);
            }
        }
    }
}

pub fn tasks(store: Store, request: ListTasksRequest) -> impl Stream<Item = Result<TaskRecord, Status>> {
    try_stream! {
        let limit = if request.limit == 0 { usize::MAX } else { request.limit as usize };
        let (mut sent, mut before) = (0, Some(i64::MAX));
        while let Some(position) = before.filter(|_| sent < limit) {
            let page = store.find_tasks(&request, position).await?;
            before = page.last().map(|(position, _)| *position);
            for (_, task_id) in page.into_iter().take(limit - sent) {
                sent += 1;
                yield store.task(&task_id).await?;
            }
        }
    }
}

pub fn updates(
    store: Store,
    task_ids: Vec<String>,
    heartbeat: Duration,
) -> impl Stream<Item = Result<TaskUpdate, Status>> {
    let update = |body| TaskUpdate { body };
    try_stream! {
        let mut changed: Vec<_> = task_ids.iter().cloned().map(Topic::Task).collect();
        let changes = store.subscribe(changed.clone());
        let mut progress_sent: HashMap<_, _> = task_ids.into_iter().map(|task_id| (task_id, 0)).collect();
        while !progress_sent.is_empty() {
            for topic in changed {
                let Topic::Task(task_id) = topic else { continue };
                let Some(sent) = progress_sent.get_mut(&task_id) else { continue };
                // Read before the progress, so that no line can slip in between the two.
                let record = store.task(&task_id).await?;
                loop {
                    let page = store.progress_after(&task_id, *sent).await?;
                    if page.is_empty() {
                        break;
                    }
                    for (position, line) in page {
                        *sent = position;
                        yield update(Some(Body::Progress(line)));
                    }
                }
                if record.ending.is_some() {
                    progress_sent.remove(&task_id);
                    yield update(Some(Body::Finished(record)));
                }
            }
            changed = Vec::new();
            if !progress_sent.is_empty() {
                match timeout(heartbeat, changes.next()).await {
                    Ok(topics) => changed.extend(topics),
                    Err(_) => yield update(None),
                }
            }
        }
    }
}

pub fn events(
    store: Store,
    request: ListEventsRequest,
    heartbeat: Duration,
) -> impl Stream<Item = Result<Event, Status>> {
    try_stream! {
        let changes = store.subscribe([Topic::Feed]);
        let mut cursor = request.after;
        loop {
            let page = store.events_after(&cursor).await?;
            if page.is_empty() && !request.follow {
                break;
            }
            if page.is_empty() && timeout(heartbeat, changes.next()).await.is_err() {
                yield Event { cursor: cursor.clone(), kind: "heartbeat".into(), ..Event::default() };
            }
            for event in page {
                cursor.clone_from(&event.cursor);
                yield event;
            }
        }
    }
}
