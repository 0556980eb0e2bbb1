//! Where host code sends what the operator should see while a task runs.

use std::rc::Rc;

tokio::task_local! {
    static SINK: Rc<dyn Fn(&str)>;
}

/// Sends whatever `work` reports to `sink`.
pub async fn capture<T>(sink: Rc<dyn Fn(&str)>, work: impl Future<Output = T>) -> T {
    SINK.scope(sink, work).await
}

pub fn report(line: &str) {
    let _ = SINK.try_with(|sink| sink(line));
}
