//! One HTTP request, with exactly the headers that a test gives.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::in_time;

/// `head` is the method and the path, and then a line for each header. Gives the status, and the
/// whole response.
pub async fn http(address: &str, head: &[&str], body: &str) -> (u16, String) {
    let headers: String = head[1..].iter().map(|header| format!("{header}\r\n")).collect();
    let (line, length) = (head[0], body.len());
    let request = format!(
        "{line} HTTP/1.1\r\n{headers}connection: close\r\ncontent-length: {length}\r\n\r\n{body}"
    );
    let (mut stream, mut response) = (TcpStream::connect(address).await.unwrap(), String::new());
    stream.write_all(request.as_bytes()).await.unwrap();
    in_time("a response", stream.read_to_string(&mut response)).await.unwrap();
    (response.split(' ').nth(1).unwrap().parse().unwrap(), response)
}
