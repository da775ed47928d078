import java.util.ArrayList;
import java.util.List;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.Session;
import javax.jms.TextMessage;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.springframework.jms.connection.CachingConnectionFactory;
import org.springframework.jms.core.JmsTemplate;
import org.springframework.jms.listener.DefaultMessageListenerContainer;
import org.springframework.jms.listener.SessionAwareMessageListener;

/** A Spring program on ActiveMQ's client, with nothing of spanmq's in it but the URL. */
public final class Orders {
    private Orders() {}

    public static void main(String[] args) throws JMSException {
        run(args.length > 0 ? args[0] : "tcp://127.0.0.1:7400").forEach(System.out::println);
    }

    /** Sends three orders to its own workers, and gives their answers. */
    static List<String> run(String url) throws JMSException {
        CachingConnectionFactory connections = new CachingConnectionFactory(new ActiveMQConnectionFactory(url));
        connections.setCacheConsumers(false);

        DefaultMessageListenerContainer workers = new DefaultMessageListenerContainer();
        workers.setConnectionFactory(connections);
        workers.setDestinationName("orders");
        workers.setConcurrency("2");
        workers.setSessionTransacted(true);
        workers.setMessageListener((SessionAwareMessageListener<TextMessage>) Orders::ship);
        workers.initialize();
        workers.start();

        JmsTemplate template = new JmsTemplate(connections);
        template.setReceiveTimeout(30_000);
        List<String> answers = new ArrayList<>();
        for (String order : List.of("order 1", "order 2", "order 3")) {
            Message answer = template.sendAndReceive("orders", session -> session.createTextMessage(order));
            answers.add(((TextMessage) answer).getText());
        }
        workers.shutdown();
        connections.destroy();
        return answers;
    }

    /** The answer is sent, and the order acknowledged, in one transaction. */
    private static void ship(TextMessage order, Session session) throws JMSException {
        session.createProducer(order.getJMSReplyTo()).send(session.createTextMessage(order.getText() + " is shipped"));
    }
}
