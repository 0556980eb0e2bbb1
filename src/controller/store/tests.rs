//! What any database behind the store must do.

use super::*;
use crate::base::time::Micros;
use crate::protocol::certificate::Authority;
use crate::protocol::wire::task_record::State;
use crate::protocol::wire::{Hello, Progress, Signed, Task, TaskResult, Token};
use crate::protocol::{Code, Failure, limits};

struct Fixture {
    store: Store,
    _folder: tempfile::TempDir,
}

impl Fixture {
    async fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("odd ?#% name").tempdir().unwrap();
        let path = folder.path().join("db");
        std::fs::File::create(&path).unwrap();
        let store = Store::open_sqlite(&path).await.unwrap();
        let fleet = Fleet { authority: Authority::generate().unwrap(), hosts: Vec::new() };
        store.found_fleet(&fleet, "admin", Role::Admin).await.unwrap();
        Self { store, _folder: folder }
    }

    async fn token(&self, secret: u8, replace: &str) {
        let token_id = secret.to_string();
        let token = Token {
            token_id,
            uses_left: 1,
            expires_at_us: i64::MAX,
            replace: replace.into(),
            ..Token::default()
        };
        self.store.add_token(&token, &[secret; 32]).await.unwrap();
    }

    async fn enroll(&self, secret: u8, node_id: &str, name: &str) -> Result<(), String> {
        let applicant = Applicant { node_id: node_id.into(), name: name.into(), identity: Signed::default() };
        self.store.enroll(&[secret; 32], applicant).await.map_err(|error| error.to_string())
    }

    async fn node(&self, secret: u8, node_id: &str) -> Session {
        self.token(secret, "").await;
        self.enroll(secret, node_id, node_id).await.unwrap();
        self.store.begin_session(node_id, &Hello::default()).await.unwrap()
    }

    async fn submit(
        &self,
        node_id: &str,
        task_ids: impl IntoIterator<Item = String>,
        expires_at_us: i64,
    ) -> Vec<Result<(), Failure>> {
        let submission = |task_id| {
            let task = Task { task_id, node_id: node_id.into(), expires_at_us, ..Task::default() };
            Ok(Submission { signed: Signed { payload: task.encode_to_vec(), ..Signed::default() }, task })
        };
        self.store.submit(task_ids.into_iter().map(submission).collect(), "admin").await.unwrap()
    }

    async fn state(&self, task_id: &str) -> State {
        self.store.task(task_id).await.unwrap().state()
    }
}

#[tokio::test]
async fn enrolling_again_after_a_lost_reply_succeeds_and_a_refusal_spends_nothing() {
    let it = Fixture::new().await;
    it.node(1, "a").await;
    assert_eq!(it.enroll(1, "a", "a").await, Ok(()));
    assert_eq!(it.enroll(1, "b", "b").await, Err("the token is spent or revoked".into()));

    it.token(2, "").await;
    assert!(it.enroll(2, "b", "a").await.unwrap_err().contains("the name a is in use"));
    assert_eq!(it.enroll(2, "b", "b").await, Ok(()));
}

#[tokio::test]
async fn only_a_task_that_was_never_sent_expires() {
    let it = Fixture::new().await;
    it.node(1, "a").await;
    it.submit("a", ["sent".into()], i64::MAX).await;
    it.submit("a", ["late".into()], Micros::now().0).await;
    assert_eq!(it.store.take_deliveries("a", 0, 8).await.unwrap().len(), 1);
    sqlx::query("UPDATE tasks SET expires_at = 1").execute(&it.store.writer).await.unwrap();

    it.store.expire_unsent().await.unwrap();

    assert_eq!([it.state("sent").await, it.state("late").await], [State::Sent, State::Finished]);
    assert_eq!(it.store.take_deliveries("a", 0, 8).await.unwrap()[0].1.task_id, "sent");
}

#[tokio::test]
async fn a_node_speaks_only_for_its_own_tasks() {
    let it = Fixture::new().await;
    let (a, b) = (it.node(1, "a").await, it.node(2, "b").await);
    it.submit("a", ["t".into()], i64::MAX).await;
    let digest = it.store.task("t").await.unwrap().task.unwrap().digest();
    let result = TaskResult { task_id: "t".into(), task_sha256: digest.into(), ..TaskResult::default() };
    let other_payload = TaskResult { task_sha256: vec![0; 32], ..result.clone() };
    let finish =
        async |session, result| it.store.finish_task(session, result, &Signed::default()).await.unwrap();

    it.store.add_progress(&b, vec![Progress { task_id: "t".into(), ..Progress::default() }]).await.unwrap();
    assert_eq!(it.store.progress_after("t", 0).await.unwrap(), []);
    assert!(!finish(&b, &result).await && !finish(&a, &other_payload).await);
    assert!(finish(&a, &result).await && !finish(&a, &result).await);
}

#[tokio::test]
async fn a_nodes_queue_is_bounded() {
    let it = Fixture::new().await;
    it.node(1, "a").await;
    sqlx::query(
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < $1)
         INSERT INTO tasks (seq, task_id, node_id, node_name, task_type, correlation_id, expires_at, submitted_by, submitted_at, task)
         SELECT -i, CAST(i AS TEXT), 'a', '', '', '', 0, '', 0, $2 FROM n",
    )
    .bind(limits::UNFINISHED_TASKS as i64 - 1)
    .bind(vec![0_u8])
    .execute(&it.store.writer)
    .await
    .unwrap();

    let verdicts = it.submit("a", ["last".into(), "too many".into(), "last".into()], i64::MAX).await;

    let codes: Vec<_> =
        verdicts.into_iter().map(|verdict| verdict.err().map(|failure| failure.code)).collect();
    assert_eq!(codes, [None, Some(Code::Busy), None]);
}
