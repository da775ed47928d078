import java.io.BufferedInputStream;
import java.io.BufferedOutputStream;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import javax.jms.BytesMessage;
import javax.jms.Connection;
import javax.jms.DeliveryMode;
import javax.jms.Destination;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.Session;
import javax.jms.Topic;
import org.apache.activemq.ActiveMQConnectionFactory;

/**
 * Makes the JMS calls that the checker asks for, on ActiveMQ's client: {@code Clients PORT}.
 *
 * <p>Each socket on that port stands for one JMS connection. A request and its answer are each a text
 * and a body, both after their lengths. The answer's text is {@code ok}, {@code new} or {@code
 * redelivered}, or else the exception. The end of the requests closes the JMS connection.
 */
final class Clients {
    private static final Answer OK = new Answer("ok", new byte[0]);

    private record Answer(String text, byte[] body) {}

    private volatile Connection connection;
    /** What the exception listener has heard, which answers every later request. */
    private volatile JMSException heard;
    private Session session;
    private MessageProducer producer;
    private MessageConsumer consumer;
    private Message last;

    public static void main(String[] args) throws IOException {
        try (ServerSocket server = new ServerSocket(Integer.parseInt(args[0]), 0, InetAddress.getLoopbackAddress())) {
            while (true) {
                Socket socket = server.accept();
                new Thread(() -> new Clients().serve(socket)).start();
            }
        }
    }

    private void serve(Socket socket) {
        // This thread goes on reading, so that it can close the connection under a receive.
        ExecutorService caller = Executors.newSingleThreadExecutor();
        try {
            socket.setTcpNoDelay(true);
            DataInputStream in = new DataInputStream(new BufferedInputStream(socket.getInputStream()));
            DataOutputStream out = new DataOutputStream(new BufferedOutputStream(socket.getOutputStream()));
            while (true) {
                String[] words = new String(in.readNBytes(in.readInt()), StandardCharsets.UTF_8).split(" ");
                byte[] body = in.readNBytes(in.readInt());
                caller.submit(() -> write(out, answer(words, body)));
            }
        } catch (IOException ended) {
            caller.shutdown();
        }
        try {
            if (connection != null) {
                connection.close();
            }
        } catch (JMSException cause) {
            cause.printStackTrace();
        }
    }

    private static Void write(DataOutputStream out, Answer answer) throws IOException {
        for (byte[] part : new byte[][] {answer.text.getBytes(StandardCharsets.UTF_8), answer.body}) {
            out.writeInt(part.length);
            out.write(part);
        }
        out.flush();
        return null;
    }

    private Answer answer(String[] words, byte[] body) {
        try {
            return heard == null ? call(words, body) : new Answer("the listener has heard " + heard, OK.body);
        } catch (JMSException | RuntimeException cause) {
            return new Answer(cause.toString(), OK.body);
        }
    }

    private Answer call(String[] words, byte[] body) throws JMSException {
        switch (words[0]) {
            case "connect" -> connect(words[1], Integer.parseInt(words[2]));
            case "consume" -> consumer = session.createConsumer(destination(words[1]));
            case "subscribe" -> consumer = session.createDurableSubscriber((Topic) destination(words[1]), words[2]);
            case "close" -> consumer.close();
            case "send" -> send(destination(words[1]), Boolean.parseBoolean(words[2]), body);
            case "acknowledge" -> last.acknowledge();
            case "commit" -> session.commit();
            case "rollback" -> session.rollback();
            case "receive" -> {
                return receive(Long.parseLong(words[1]));
            }
            default -> throw new IllegalArgumentException(words[0]);
        }
        return OK;
    }

    private void connect(String url, int mode) throws JMSException {
        connection = new ActiveMQConnectionFactory(url).createConnection();
        connection.setExceptionListener(cause -> heard = cause);
        connection.start();
        session = connection.createSession(mode == Session.SESSION_TRANSACTED, mode);
        producer = session.createProducer(null);
    }

    private Destination destination(String name) throws JMSException {
        String[] parts = name.split(":");
        return "queue".equals(parts[0]) ? session.createQueue(parts[1]) : session.createTopic(parts[1]);
    }

    private void send(Destination to, boolean isTransient, byte[] body) throws JMSException {
        BytesMessage message = session.createBytesMessage();
        message.writeBytes(body);
        producer.setDeliveryMode(isTransient ? DeliveryMode.NON_PERSISTENT : DeliveryMode.PERSISTENT);
        producer.send(to, message);
    }

    private Answer receive(long waitMs) throws JMSException {
        BytesMessage message = (BytesMessage) consumer.receive(waitMs);
        if (message == null) {
            return OK;
        }
        last = message;
        byte[] body = new byte[(int) message.getBodyLength()];
        message.readBytes(body);
        return new Answer(message.getJMSRedelivered() ? "redelivered" : "new", body);
    }
}
