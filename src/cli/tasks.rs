//! `gpuaas tasks`.

use serde::Serialize;
use serde_json::Value;
use uuid::Uuid;

use super::Verdict;
use super::output::{self, Row, details, indent};
use super::session::Session;
use super::watch::{self, Wait};
use crate::base::time::Micros;
use crate::catalog::Entry;
use crate::client::{Client, Error, Outcome, Pins, Report, Result, Submitted};
use crate::protocol::names;
use crate::protocol::wire::{Cancel, CancelTaskRequest, ListTasksRequest, Task, TaskRecord};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List tasks, newest first
    List {
        /// Only this node's
        #[arg(short, long, value_parser = names::node_name)]
        node: Option<String>,
        /// Only this type
        #[arg(long = "type", value_name = "TYPE")]
        task_type: Option<String>,
        /// Only those with this correlation id
        #[arg(long, value_name = "TEXT")]
        correlation_id: Option<String>,
        /// Only those with no result yet
        #[arg(long)]
        unfinished: bool,
        /// At most this many; 0 for all
        #[arg(long, default_value_t = 50)]
        limit: u32,
    },
    /// Show a task with its parameters and result
    Show { task_id: Uuid },
    /// Follow tasks until they end
    Watch {
        #[arg(required = true, value_name = "TASK_ID")]
        task_ids: Vec<Uuid>,
    },
    /// Stop a task. Steps that it has completed stay done
    Cancel { task_id: Uuid },
}

impl Row for Report {
    const HEADER: &[&str] = &["TASK", "NODE", "TYPE", "STATUS", "SUBMITTED"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.task_id.clone(),
            self.node.clone(),
            self.task_type.clone(),
            watch::headline(self),
            output::time(self.submitted_at),
        ]
    }
}

pub fn report(record: &TaskRecord, pins: &Pins) -> Report {
    Report::of_record(&record.task.clone().unwrap_or_default(), record, pins)
}

pub async fn run(command: Command, session: &Session) -> Verdict {
    let client = session.connect().await?;
    let pins = client.pins()?;
    match command {
        Command::List { node, task_type, correlation_id, unfinished, limit } => {
            let [node_name, task_type, correlation_id] =
                [node, task_type, correlation_id].map(Option::unwrap_or_default);
            let request = ListTasksRequest {
                node_name,
                task_type,
                correlation_id,
                unfinished,
                limit,
                task_ids: Vec::new(),
            };
            let reports: Vec<_> =
                client.tasks(request).await?.iter().map(|record| report(record, &pins)).collect();
            session.output.list(&reports);
            Ok(true)
        }
        Command::Show { task_id } => {
            let shown = Shown::of(&find(&client, task_id).await?, &pins);
            session.output.one(&shown, || shown.render());
            Ok(shown.report.status != Outcome::Unverified)
        }
        Command::Watch { task_ids } => {
            let mut tasks = Vec::new();
            for task_id in task_ids {
                let record = find(&client, task_id).await?;
                // Taken as unfinished, so that its progress is shown again.
                let task = record.task.unwrap_or_default();
                tasks.push(Submitted { report: Report::of_task(&task), task, online: true });
            }
            watch::watch(&client, tasks, &pins, Wait::ForOnlineNodes, session.output).await
        }
        Command::Cancel { task_id } => {
            let task = find(&client, task_id).await?.task.unwrap_or_default();
            let cancel = Some(session.signer()?.sign(&Cancel { task_sha256: task.digest().into() }));
            let request = CancelTaskRequest { task_id: task_id.to_string(), cancel };
            let report = Report::of_record(
                &task,
                &client.call(async |api| api.cancel_task(request).await).await?,
                &pins,
            );
            let too_late = report.status.is_final() && report.error.as_deref() != Some("cancelled");
            session.output.one(&report, || match (too_late, report.status.is_final()) {
                (true, _) => format!("The task had already ended: {}.", watch::headline(&report)),
                (false, true) => "Cancelled.".into(),
                (false, false) => format!(
                    "Asked {} to stop it. `gpuaas tasks watch {task_id}` shows how it ends.",
                    report.node
                ),
            });
            Ok(!too_late)
        }
    }
}

async fn find(client: &Client, task_id: Uuid) -> Result<TaskRecord> {
    let task_id = task_id.to_string();
    let records =
        client.tasks(ListTasksRequest { task_ids: vec![task_id.clone()], ..Default::default() }).await?;
    let is_it = |record: &TaskRecord| {
        record.task.as_ref().is_some_and(|task| task.peek().is_ok_and(|task: Task| task.task_id == task_id))
    };
    records.into_iter().find(is_it).ok_or_else(|| Error::Usage(format!("there is no task {task_id}")))
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    report: Report,
    /// With secrets blanked. Null for a type that this CLI does not know, whose secrets it could not find.
    params: Value,
    issued_at: Micros,
    expires_at: Micros,
}

impl Shown {
    fn of(record: &TaskRecord, pins: &Pins) -> Self {
        let task: Task = record.task.clone().unwrap_or_default().peek().unwrap_or_default();
        let shape = Entry::find(&task.task_type).map(|entry| entry.shape());
        let params = shape.and_then(|shape| {
            Ok(shape
                .redacted(shape.conform(crate::catalog::params::document::from_json(&task.params_json)?)?))
        });
        Self {
            report: report(record, pins),
            params: params.unwrap_or_default(),
            issued_at: Micros(task.issued_at_us),
            expires_at: Micros(task.expires_at_us),
        }
    }

    fn render(&self) -> String {
        let report = &self.report;
        let by = report.submitted_by.clone().unwrap_or_default();
        let head = details([
            ("Type", report.task_type.clone()),
            ("Signed", format!("{} by {}", self.issued_at, report.signer.clone().unwrap_or_default())),
            ("Submitted", format!("{} by {by}", output::time(report.submitted_at))),
            ("Valid until", self.expires_at.to_string()),
            ("Finished", report.finished_at.map(|time| time.to_string()).unwrap_or_default()),
            ("Correlation", report.correlation_id.clone().unwrap_or_default()),
            (
                "Result",
                if report.pinned {
                    format!("signed by the identity pinned for {}", report.node)
                } else {
                    String::new()
                },
            ),
        ]);
        let has_params = self.params.as_object().is_some_and(|params| !params.is_empty());
        let params = if has_params {
            format!("\nParameters\n{}", indent(&output::yaml(&self.params)))
        } else {
            String::new()
        };
        format!("{head}{params}\n\n{}", watch::render(report))
    }
}
