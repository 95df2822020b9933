//! Servers for the remote cache, on the loopback address: Debian's nginx, and one that misbehaves as a test tells it to.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::Child,
    sync::{Arc, Mutex},
    thread,
};

use super::{Project, blocks, wait_until};

/// The port of a socket that has just been closed.
pub fn unused_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// nginx with the manual's `location` block, which keeps its entries in `served/fatlink`.
pub struct Nginx {
    process: Child,
    pub url: String,
}

impl Nginx {
    pub const READ_TOKEN: &str = "READ-TOKEN";
    pub const WRITE_TOKEN: &str = "WRITE-TOKEN";

    pub fn start(project: &Project) -> Self {
        Self::launch(project, "http", "")
    }

    /// Its certificate is for 127.0.0.1, from the authority in `authority.pem`.
    pub fn start_with_tls(project: &Project) -> Self {
        project.sh("new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
             $new -subj /CN=authority -keyout authority.key -out authority.pem
             $new -subj /CN=server -keyout server.key -out server.pem -CA authority.pem -CAkey authority.key \
                -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE");
        Self::launch(project, "https", " ssl; ssl_certificate server.pem; ssl_certificate_key server.key")
    }

    fn launch(project: &Project, scheme: &str, tls: &str) -> Self {
        let port = unused_port();
        let location = blocks("docs/guides/ci.md", "nginx").remove(0).replace("/srv/cache", "served");
        let temporaries =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path {it};"));
        project.write(
            "nginx.conf",
            format!(
                "daemon off; master_process off; pid nginx.pid; error_log nginx.log; events {{}}
                 http {{ access_log access.log; {} server {{ listen 127.0.0.1:{port}{tls}; {location} }} }}",
                temporaries.concat()
            ),
        );
        let process = project.command("exec $DEPS/nginx/usr/sbin/nginx -p $PWD -c nginx.conf").spawn().unwrap();
        let nginx = Self { process, url: format!("{scheme}://127.0.0.1:{port}/fatlink") };
        wait_until("nginx listens", || project.path("nginx.pid").exists());
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub authorization: Option<String>,
}

/// Lets a function answer each request, and then closes the connection.
pub struct MockServer {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl MockServer {
    pub fn start(answer: impl Fn(&Request, &mut TcpStream) -> io::Result<()> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        let serve = Arc::new(move |mut stream: TcpStream| {
            let request = read_request(&stream)?;
            requests.lock().unwrap().push(request.clone());
            answer(&request, &mut stream)
        });
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let serve = serve.clone();
                thread::spawn(move || serve(stream));
            }
        });
        server
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

fn read_request(stream: &TcpStream) -> io::Result<Request> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| {
        let mut fields = head.iter().filter_map(|line| line.split_once(": "));
        fields.find(|(field, _)| field.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_owned())
    };
    let length = header("content-length").map_or(0, |length| length.parse().unwrap());
    io::copy(&mut reader.take(length), &mut io::sink())?;
    let words: Vec<&str> = head.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ').collect();
    Ok(Request { method: words[0].to_owned(), path: words[1].to_owned(), authorization: header("authorization") })
}

/// Sends a whole answer. `status` may go on with header lines.
pub fn respond(stream: &mut TcpStream, status: &str, body: &[u8]) -> io::Result<()> {
    write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len())?;
    stream.write_all(body)
}

/// Keeps the connection open until the client closes it.
pub fn stall(stream: &mut TcpStream) -> io::Result<()> {
    io::copy(stream, &mut io::sink()).map(drop)
}
