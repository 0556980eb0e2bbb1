//! Which container runtimes this host has, and what each can do.

use std::path::PathBuf;
use std::time::Duration;

use crate::base::time::show_duration;
use crate::catalog::workloads::{OciRuntimeStatus, Runtime, RuntimeProbe, Runtimes};
use crate::handlers::{Context, Query};
use crate::host::containers::cdi::Specs;
use crate::host::containers::compose::Provider;
use crate::host::containers::{self, Engine};
use crate::host::exec::{self, Command};
use crate::host::gpu;
use crate::protocol::Failure;

const PROBE_DEADLINE: Duration = Duration::from_secs(5);
const NERDCTL: &str = "nerdctl";

/// `ask` gives the version, and why GPUs cannot be used.
async fn probe(
    name: &str,
    path: Option<PathBuf>,
    ask: impl Future<Output = Result<(String, Option<String>), Failure>>,
) -> RuntimeProbe {
    let answer = match tokio::time::timeout(PROBE_DEADLINE, ask).await {
        Ok(answer) => answer.map_err(|failure| failure.message),
        Err(_) => Err(format!("{name} did not answer within {}", show_duration(PROBE_DEADLINE))),
    };
    let obstacle = answer.clone().map_or_else(Some, |(_, obstacle)| obstacle);
    RuntimeProbe {
        name: name.into(),
        binary: name.into(),
        installed: path.is_some(),
        reachable: answer.is_ok(),
        path: path.map(|path| path.to_string_lossy().into_owned()),
        probe_error: answer.clone().err(),
        version_output: answer.ok().map(|(version, _)| version),
        gpus_usable: obstacle.is_none(),
        gpus_unusable_reason: obstacle,
    }
}

impl Query for OciRuntimeStatus {
    async fn answer(&self, _: &Context) -> Result<Runtimes, Failure> {
        let (driver, specs) = (gpu::survey().await?.driver, Specs::read());
        let mut runtimes = Vec::new();
        for runtime in Runtime::ALL {
            let ask = async {
                let engine = Engine::connect(runtime).await?;
                let obstacles = [driver.problem.clone(), engine.gpu_obstacle(&specs).await?];
                let obstacle =
                    obstacles.into_iter().flatten().reduce(|first, second| format!("{first}; {second}"));
                Ok((engine.release, obstacle))
            };
            runtimes.push(probe(runtime.name(), containers::program(runtime), ask).await);
        }
        let selected_runtime =
            Runtime::ALL.into_iter().zip(&runtimes).find(|(_, it)| it.reachable).map(|it| it.0);
        let ask = async {
            let version = Command::new(NERDCTL).arg("version").read().await?;
            Ok((version.trim().to_owned(), Some("the agent launches only on Docker and Podman".to_owned())))
        };
        runtimes.push(probe(NERDCTL, exec::find(NERDCTL), ask).await);

        let compose = Provider::find().await;
        Ok(Runtimes {
            available: selected_runtime.is_some(),
            selected_runtime,
            approved_runtime_names: runtimes.iter().map(|probe| probe.name.clone()).collect(),
            runtimes,
            compose_provider: compose.as_ref().ok().map(Provider::name),
            compose_version: compose.as_ref().ok().map(|provider| provider.version.clone()),
            compose_error: compose.err().map(|failure| failure.message),
        })
    }
}
