//! What the lab's two engines cannot show, against scripted ones.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixListener;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::cdi::{Attachment, Specs};
use super::spec::Spec;
use super::*;
use crate::catalog::gpu::Gpu;
use crate::catalog::tests::parse;
use crate::catalog::workloads::OciLaunch;
use crate::host::progress;
use crate::protocol::Code;

struct Mock {
    engine: Engine,
    /// Each with its headers and body.
    requests: Arc<Mutex<Vec<String>>>,
    _folder: tempfile::TempDir,
}

/// An engine that refuses API versions outside `apis`, and answers a pull with `pull`.
async fn mock(runtime: Runtime, release: &str, apis: [&'static str; 2], pull: &'static str) -> Mock {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("socket");
    let (listener, requests) = (UnixListener::bind(&socket).unwrap(), Arc::new(Mutex::new(Vec::new())));
    let about = json!({"Version": release, "MinAPIVersion": apis[0], "ApiVersion": apis[1]}).to_string();
    let log = requests.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request = read_request(&mut stream);
            let path = request.split(' ').nth(1).unwrap();
            let (status, body) = match path[2..].split_once('/') {
                None => (200, &*about),
                Some((api, _)) if !(apis[0]..=apis[1]).contains(&api) => {
                    (400, r#"{"message":"unsupported API"}"#)
                }
                Some((_, rest)) if rest.starts_with("images/create") => (200, pull),
                Some((_, rest)) if rest.ends_with("/start?") => (304, ""),
                Some(_) => (200, r#"{"Id":"1"}"#),
            };
            log.lock().unwrap().push(request);
            write!(stream, "HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        }
    });
    Mock { engine: Engine::at(runtime, &socket).await.unwrap(), requests, _folder: folder }
}

fn read_request(stream: impl Read) -> String {
    let (mut reader, mut request) = (BufReader::new(stream), String::new());
    while reader.read_line(&mut request).unwrap() > 2 {}
    let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    reader.take(length.unwrap_or(0)).read_to_string(&mut request).unwrap();
    request
}

fn launch() -> OciLaunch {
    let login = json!({"username": "u", "password": "???>>>~~~"});
    parse(json!({"name": "w1", "image": "reg.example:5000/ml/train", "shm_size": "8GiB", "registry_auth": login})).unwrap()
}

#[tokio::test]
async fn a_launch_works_on_engines_with_no_api_version_in_common() {
    for apis in [["1.24", "1.41"], ["1.44", "1.52"], ["1.48", "1.60"]] {
        let (mock, task) = (mock(Runtime::Docker, "1", apis, "{\"status\":\"Done\"}\r\n").await, launch());
        mock.engine.pull(&task.image, task.registry_auth.as_ref()).await.unwrap();
        let id = mock.engine.create("w1", &Spec::new(&task, &Attachment::default()).unwrap()).await.unwrap();
        mock.engine.start(&id, "w1").await.unwrap();

        let [_, pull, _, create, _] = &mock.requests.lock().unwrap()[..] else {
            panic!("other requests were made")
        };
        assert!(pull.contains("?fromImage=reg.example%3A5000%2Fml%2Ftrain&tag=latest "), "{pull}");
        let login = pull.lines().find_map(|line| line.strip_prefix("x-registry-auth: ")).unwrap();
        assert!(login.contains(['-', '_']) && !login.contains(['+', '/']), "{login}");
        assert!(create.contains(r#""ShmSize":8589934592"#), "{create}");
    }
}

#[tokio::test]
async fn an_error_at_the_end_of_a_200_fails_the_pull() {
    for reply in [
        "{\"status\":\"Downloading\",\"id\":\"a\"}\n{\"error\":\"no space left\"}\n",
        "{\"status\":\"Downloading\",\"id\":\"a\"}\n{\"errorDetail\":{\"message\":\"no space left\"}}",
    ] {
        let mock = mock(Runtime::Docker, "1", ["1.24", "1.45"], reply).await;
        let shown = Rc::new(RefCell::new(String::new()));
        let sink = Rc::new({
            let shown = shown.clone();
            move |line: &str| shown.borrow_mut().push_str(line)
        });
        let failure = progress::capture(sink, mock.engine.pull(&launch().image, None)).await.unwrap_err();
        assert_eq!(*shown.borrow(), "a: Downloading");
        assert_eq!(failure.message, "docker cannot pull reg.example:5000/ml/train:latest: no space left");
    }
}

/// A spec in YAML with these names, each for `/dev/nvidia<minor>`.
fn specs(version: &str, devices: &[(&str, u32)]) -> Specs {
    let device = |(name, minor): &(&str, u32)| {
        format!("- name: \"{name}\"\n  containerEdits:\n    deviceNodes:\n    - path: /dev/nvidia{minor}\n")
    };
    let devices: String = devices.iter().map(device).collect();
    let folder = tempfile::tempdir().unwrap();
    let text = format!("---\ncdiVersion: {version}\nkind: nvidia.com/gpu\ndevices:\n{devices}");
    std::fs::write(folder.path().join("nvidia.yaml"), text).unwrap();
    Specs::read_from(&[folder.path()])
}

#[tokio::test]
async fn an_engine_that_would_not_attach_gpus_says_why() {
    for (runtime, release, spec, expected) in [
        (Runtime::Podman, "4.9.3", "0.5.0", Some("podman 4.9.3 cannot attach GPUs by CDI; install 5.4")),
        (Runtime::Podman, "4.9.3", "0.7.0", Some("nvidia.yaml has cdiVersion 0.7.0, which needs podman 5.1")),
        (Runtime::Podman, "5.4.2", "0.7.0", None),
        (Runtime::Docker, "20.10.24+dfsg1", "0.5.0", Some("install 25.0 or later")),
        (Runtime::Docker, "26.1.5", "0.5.0", Some("CDI is off in docker")),
    ] {
        let mock = mock(runtime, release, ["1.24", "1.41"], "").await;
        let obstacle = mock.engine.gpu_obstacle(&specs(spec, &[("0", 0)])).await.unwrap();
        assert_eq!(obstacle.is_some(), expected.is_some(), "{release}: {obstacle:?}");
        assert!(obstacle.unwrap_or_default().contains(expected.unwrap_or_default()), "{release}");
    }
}

#[test]
fn a_cdi_name_counts_only_if_it_leads_to_the_gpus_own_file() {
    let gpu: Value = json!({
        "pci_address": "1a:00.0", "uuid": "GPU-a", "index": 0, "minor": 2, "health": "healthy", "needs_scrub": false,
    });
    let gpus: [Gpu; 1] = [serde_json::from_value(gpu).unwrap()];
    for (devices, expected) in [
        (&[("0", 2), ("GPU-a", 2)][..], Ok("GPU-a")),
        (&[("0", 0), ("1", 2)], Ok("1")),
        (&[("GPU-a", 0), ("all", 2)], Err(Code::Unsupported)),
    ] {
        let names =
            specs("0.5.0", devices).attach(&gpus).map(|it| it.cdi_names).map_err(|failure| failure.code);
        assert_eq!(names, expected.map(|name| vec![format!("nvidia.com/gpu={name}")]));
    }
}
