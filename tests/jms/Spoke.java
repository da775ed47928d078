import java.nio.charset.StandardCharsets;
import javax.jms.BytesMessage;
import javax.jms.Connection;
import javax.jms.MessageConsumer;
import javax.jms.Session;
import org.apache.activemq.ActiveMQConnectionFactory;

/**
 * An application at a spoke: {@code Spoke URL TOPIC QUEUE}. It says "ready" on stderr once it has
 * subscribed. It then prints each message of the topic, and sends it on to the queue.
 */
public final class Spoke {
    private Spoke() {}

    public static void main(String[] args) throws Exception {
        Connection connection = new ActiveMQConnectionFactory(args[0]).createConnection();
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        MessageConsumer subscriber = session.createConsumer(session.createTopic(args[1]));
        connection.start();
        System.err.println("ready");
        while (true) {
            BytesMessage message = (BytesMessage) subscriber.receive();
            byte[] body = new byte[(int) message.getBodyLength()];
            message.readBytes(body);
            String words = new String(body, StandardCharsets.UTF_8);
            System.out.println(words);
            Fixture.send(session, session.createQueue(args[2]), words);
        }
    }
}
